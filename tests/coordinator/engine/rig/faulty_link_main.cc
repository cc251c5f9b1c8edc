// Stands in for yoke-worker on GPUs whose links are broken. These variables say how rank 1's link
// test ends: FAULT always, P2P_FAULT unless peer-to-peer access is off, and CUMEM_FAULT unless
// cuMem host buffers are. Each is "hang", "corrupt", "error", "crash", "no-card" before it begins,
// or "late-crash" after it. Anything else passes, and reports rates; "slow" first loads for 4 s.
// With NO_PEERS, the cards have no peer-to-peer access. With AWAITS_PEERS, ranks report that they
// have loaded.
#include <sys/resource.h>

#include <cstdlib>
#include <string>
#include <thread>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "worker/rpc/coordinator_stream.h"

namespace yoke {
namespace {

void Fail(CoordinatorStream& stream, absl::StatusCode code, const std::string& text) {
  internal::WorkerMessage message;
  message.mutable_failure()->set_code(static_cast<int>(code));
  message.mutable_failure()->set_message(text);
  stream.Write(message);
}

void LoadSlowly(CoordinatorStream& stream) {
  constexpr int kBytes = 40;
  internal::WorkerMessage message;
  message.mutable_heartbeat()->set_total_bytes(kBytes);
  for (int loaded = 1; loaded <= kBytes; ++loaded) {
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    message.mutable_heartbeat()->set_loaded_bytes(loaded);
    stream.Write(message);
  }
}

std::string FaultOfEnvironment() {
  const char* fault = std::getenv("FAULT");
  for (const auto& [name, cure] :
       {std::pair{"CUMEM_FAULT", "NCCL_CUMEM_HOST_ENABLE"}, {"P2P_FAULT", "NCCL_P2P_DISABLE"}}) {
    if (fault == nullptr && std::getenv(cure) == nullptr) fault = std::getenv(name);
  }
  return fault != nullptr ? fault : "";
}

[[noreturn]] void Crash() {
  const rlimit no_core = {};
  setrlimit(RLIMIT_CORE, &no_core);
  std::abort();
}

// Warns if the others took much longer to load.
void AwaitPeers(CoordinatorStream& stream) {
  internal::WorkerMessage message;
  message.mutable_loaded();
  const auto start = std::chrono::steady_clock::now();
  stream.Write(message);
  if (!stream.Read()) std::_Exit(EXIT_SUCCESS);
  if (std::chrono::steady_clock::now() - start < std::chrono::seconds(2)) return;
  message.set_warning("waited for a peer");
  stream.Write(message);
}

void Act(CoordinatorStream& stream, const std::string& fault, const v1::RankPlan& own) {
  if (fault == "no-card") return Fail(stream, absl::StatusCode::kNotFound, "no such card");
  internal::WorkerMessage message;
  message.mutable_link_test()->set_has_peer_access(std::getenv("NO_PEERS") == nullptr);
  stream.Write(message);
  if (fault == "hang") return;
  if (fault == "crash") Crash();
  if (fault == "error") return Fail(stream, absl::StatusCode::kInternal, "unhandled cuda error");
  if (fault == "corrupt") return Fail(stream, absl::StatusCode::kDataLoss, "a wrong sum");
  message.mutable_link_test()->set_passed(true);
  stream.Write(message);
  if (fault == "slow") LoadSlowly(stream);
  if (std::getenv("AWAITS_PEERS") != nullptr) AwaitPeers(stream);
  if (fault == "late-crash") Crash();
  v1::Rates& rates = *message.mutable_ready()->mutable_rates();
  rates.add_gpus()->set_gpu(own.gpu());
  rates.add_nodes()->set_ram_bytes_per_second(10);
  (*rates.add_exchanges()->mutable_free_vram_bytes())[own.gpu()] = 100 + own.gpu();
  stream.Write(message);
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  int rank = 0;
  if (argc < 3 || !absl::SimpleAtoi(argv[2], &rank)) return 2;
  const auto stream = yoke::CoordinatorStream::Open(argv[1], rank);
  const auto command = stream->Read();
  if (!command) return 1;
  yoke::Act(*stream, rank == 1 ? yoke::FaultOfEnvironment() : "",
            command->assignment().plan().ranks(rank));
  while (stream->Read()) {
  }
}
