// libFuzzer's entry, for the target that the build names in FUZZ_TARGET.
#include <algorithm>
#include <cstdint>

#include "tests/fuzz/targets.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using yoke::fuzz::kTargets, yoke::fuzz::Target;
  constexpr auto run = std::ranges::find(kTargets, FUZZ_TARGET, &Target::name)->run;
  run({reinterpret_cast<const char*>(data), size});
  return 0;
}
