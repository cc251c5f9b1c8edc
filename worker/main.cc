// yoke-worker: one rank of a plan. The coordinator starts it, and it has no use by itself.
#include <csignal>
#include <cstdio>

#include "absl/strings/numbers.h"
#include "common/base/affinity.h"
#include "worker/rpc/session.h"

int main(int argc, char** argv) {
  std::signal(SIGPIPE, SIG_IGN);

  int rank = 0;
  int numa_node = 0;
  const auto cpus = yoke::ParseCpuList(argc == 5 ? argv[3] : "");
  if (!cpus.ok() || !absl::SimpleAtoi(argv[2], &rank) || !absl::SimpleAtoi(argv[4], &numa_node)) {
    std::fputs("yoke-worker is started by `yoke serve` and `yoke run`, and not by hand.\n", stderr);
    return 2;
  }
  yoke::ServeRank(argv[1], rank, yoke::SetAffinity(*cpus, numa_node));
}
