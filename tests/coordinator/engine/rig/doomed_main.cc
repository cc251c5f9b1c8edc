// A coordinator that gets SIGKILL while one worker is frozen and the other waits for it in an
// exchange. It first writes their process ids to the file that its argument names.
#include <csignal>
#include <fstream>

#include "tests/coordinator/engine/rig/engine_rig.h"

int main(int argc, char** argv) {
  const auto engine =
      yoke::Engine::Start(yoke::testing::ReferenceEngine({.ranks = 2, .context = 30000}));
  if (argc != 2 || !engine->WaitUntilReady().ok()) return 1;
  yoke::testing::Client(*engine, {.prompt = {1}}).AwaitFirstUpdate();
  const std::vector<yoke::RankStatus> ranks = engine->status().ranks;
  std::ofstream(argv[1]) << ranks[0].pid << ' ' << ranks[1].pid;
  kill(ranks[1].pid, SIGSTOP);
  raise(SIGKILL);
}
