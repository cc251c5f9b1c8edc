// Stands in for yoke-worker on GPUs whose links are broken. FAULT says how rank 1's link test ends
// ("hang", "corrupt", or "no-card" before it begins), and FAULT_WITHOUT_P2P does so when
// peer-to-peer access is off. Anything else passes, and reports rates; "slow" first loads for 4 s.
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

void Act(CoordinatorStream& stream, const std::string& fault, const v1::RankPlan& own) {
  if (fault == "no-card") return Fail(stream, absl::StatusCode::kNotFound, "no such card");
  internal::WorkerMessage message;
  message.mutable_link_test();
  stream.Write(message);
  if (fault == "hang") return;
  if (fault == "corrupt") return Fail(stream, absl::StatusCode::kDataLoss, "a wrong sum");
  message.mutable_link_test()->set_passed(true);
  stream.Write(message);
  if (fault == "slow") LoadSlowly(stream);
  v1::Rates& rates = *message.mutable_ready()->mutable_rates();
  rates.add_gpus()->set_gpu(own.gpu());
  rates.add_nodes()->set_ram_bytes_per_second(10);
  rates.add_exchanges()->set_latency_seconds(1);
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
  const char* fault =
      std::getenv(std::getenv("NCCL_P2P_DISABLE") == nullptr ? "FAULT" : "FAULT_WITHOUT_P2P");
  yoke::Act(*stream, rank == 1 && fault != nullptr ? fault : "",
            command->assignment().plan().ranks(rank));
  while (stream->Read()) {
  }
}
