// Simulates two cards on one: runs two real ranks as threads, each on half of the multiprocessors.
//
//   pair_bench MODEL SPLIT ram|vram|none [PROMPT_TOKENS] [STREAMS] [STEP_ROWS]
//
// The ranks exchange directly, through page-locked RAM or through VRAM, or not at all. The split
// "one" runs a single rank on the whole card. In a profile's build, each half has that card's
// buses.
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "common/base/affinity.h"
#include "common/files/errors.h"
#include "kernels/cuda/cuda_backend.h"
#include "tests/bench/timed_steps.h"
#include "tests/worker/card_pair/card_pair.h"

namespace yoke {
namespace {

absl::Status RunRank(const ModelSpec& model, const v1::Plan& plan, const BenchLoad& load,
                     testing::PairRank& own) {
  ASSIGN_OR_RETURN(const std::unique_ptr<StepRunner> runner,
                   StartRank(model, plan, own.rank, std::move(own.backend), std::move(own.link),
                             nullptr, {.cpus = AllowedCpus(), .await_peers = own.meet}));
  own.meet();
  ASSIGN_OR_RETURN(const std::string report, TimeStreams(*runner, plan, load));
  if (own.rank == FlowOf(plan).sampler()) std::printf("simulated on one card, %s", report.c_str());
  own.meet();
  return absl::OkStatus();
}

absl::Status Bench(std::span<char*> words) {
  const std::string_view route = words.size() > 2 ? words[2] : "";
  BenchLoad load;
  if ((route != "ram" && route != "vram" && route != "none") || !load.Parse(words.subspan(3))) {
    return Invalid(
        "usage: pair_bench MODEL one|tensor|layer|expert ram|vram|none [PROMPT_TOKENS] [STREAMS] "
        "[STEP_ROWS]");
  }
  const bool is_alone = std::string_view(words[1]) == "one";
  ASSIGN_OR_RETURN(const ModelSpec model, OpenModel(words[0]));
  ASSIGN_OR_RETURN(const v1::Plan plan, PlanStreams(model, is_alone ? "tensor" : words[1],
                                                    is_alone ? 1 : 2, true, load));
  if (is_alone) {
    testing::PairRank only = {.meet = [] {}};
    ASSIGN_OR_RETURN(only.backend, MakeCudaBackend(""));
    return RunRank(model, plan, load, only);
  }
  return testing::OnCardPair({.has_peer_access = route == "vram"}, [&](testing::PairRank& own) {
    if (route == "none") own.link = std::make_unique<NoExchanges>();
    return RunRank(model, plan, load, own);
  });
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  // A kernel that waits for the other rank must hold up neither the loading of that rank's next
  // kernel, nor a hardware queue that their streams share.
  setenv("CUDA_MODULE_LOADING", "EAGER", 1);
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);
  const absl::Status status = yoke::Bench({argv + 1, argv + argc});
  if (!status.ok()) std::fprintf(stderr, "pair_bench: %s\n", status.ToString().c_str());
  return status.ok() ? 0 : 1;
}
