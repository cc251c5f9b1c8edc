// Prints where any CUDA program's time on the GPU went, when it exits:
//
//   CUDA_INJECTION64_PATH=build/tests/bench/libkernel_times.so PROGRAM
//
// Kernels may overlap, so each is also charged with how much later it ended than the one before.
// The most used graph is listed in order, and all kernels outside graphs by their total.
#include <cupti.h>
#include <cxxabi.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace {

constexpr size_t kBufferBytes = 8 << 20;
constexpr size_t kMostLines = 120;

struct Launch {
  uint64_t start, end;
  uint32_t graph;
  uint64_t node;
  const char* symbol;
  int blocks;
};

struct Total {
  std::string name;
  int launches = 0;
  double microseconds = 0;
  double added_microseconds = 0;
};

std::vector<Launch> launches;

void GiveBuffer(uint8_t** buffer, size_t* bytes, size_t* most_records) {
  *buffer = new uint8_t[kBufferBytes];
  *bytes = kBufferBytes;
  *most_records = 0;
}

void TakeBuffer(CUcontext /*context*/, uint32_t /*stream*/, uint8_t* buffer, size_t /*bytes*/,
                size_t used_bytes) {
  CUpti_Activity* record = nullptr;
  while (cuptiActivityGetNextRecord(buffer, used_bytes, &record) == CUPTI_SUCCESS) {
    const auto& kernel = *reinterpret_cast<CUpti_ActivityKernel9*>(record);
    launches.push_back({kernel.start, kernel.end, kernel.graphId, kernel.graphNodeId, kernel.name,
                        kernel.gridX * kernel.gridY * kernel.gridZ});
  }
  delete[] buffer;
}

std::string NameOf(const Launch& launch) {
  const std::unique_ptr<char, decltype(&free)> plain(
      abi::__cxa_demangle(launch.symbol, nullptr, nullptr, nullptr), free);
  const std::string name =
      absl::StrReplaceAll(plain ? plain.get() : launch.symbol, {{"void ", ""},
                                                                {"yoke::", ""},
                                                                {"cuda::", ""},
                                                                {"rowwise::", ""},
                                                                {"formats::", ""},
                                                                {"(anonymous namespace)::", ""}});
  return absl::StrFormat("%s x %d", name.substr(0, name.rfind('(')), launch.blocks);
}

void Print(const char* title, std::vector<Total> totals) {
  double sum = 0;
  for (const Total& total : totals) sum += total.added_microseconds;
  absl::PrintF("%s: %.0f us\n  share launches  us each    added\n", title, sum);
  totals.resize(std::min(totals.size(), kMostLines));
  for (const Total& total : totals) {
    absl::PrintF("%6.1f%% %8d %8.1f %8.1f  %s\n", 100 * total.added_microseconds / sum,
                 total.launches, total.microseconds / total.launches,
                 total.added_microseconds / total.launches, total.name);
  }
}

void Report() {
  cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
  std::ranges::sort(launches, {}, &Launch::end);
  std::map<uint32_t, int> graph_launches = {{0, 0}};
  for (const Launch& launch : launches) graph_launches[launch.graph] += launch.graph != 0 ? 1 : 0;
  const uint32_t busiest =
      std::ranges::max_element(graph_launches, {}, [](auto entry) { return entry.second; })->first;

  std::vector<Total> nodes, others;
  std::map<std::string, size_t> places;
  for (const Launch* before = nullptr; const Launch& launch : launches) {
    const bool follows =
        before != nullptr && launch.graph == before->graph &&
        (launch.graph != 0 ? launch.node > before->node : launch.start < before->end);
    const uint64_t since = follows ? before->end : launch.start;
    before = &launch;
    if (launch.graph != 0 && launch.graph != busiest) continue;
    std::vector<Total>& totals = launch.graph != 0 ? nodes : others;
    const auto [place, is_new] = places.try_emplace(
        launch.graph != 0 ? std::to_string(launch.node) : NameOf(launch), totals.size());
    if (is_new) totals.push_back({NameOf(launch)});
    Total& total = totals[place->second];
    ++total.launches;
    total.microseconds += static_cast<double>(launch.end - launch.start) / 1e3;
    total.added_microseconds += static_cast<double>(launch.end - since) / 1e3;
  }
  std::ranges::sort(others, std::greater(), &Total::added_microseconds);
  Print("The most used graph", nodes);
  Print("Outside graphs", others);
}

}  // namespace

// The driver calls this when it starts.
extern "C" int InitializeInjection() {
  std::atexit(Report);
  const bool traces = cuptiActivityRegisterCallbacks(GiveBuffer, TakeBuffer) == CUPTI_SUCCESS &&
                      cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL) == CUPTI_SUCCESS;
  return traces ? 1 : 0;
}
