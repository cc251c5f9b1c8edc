#include "coordinator/supervisor/rank_server.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "common/base/blocking_queue.h"
#include "proto/worker.grpc.pb.h"

namespace yoke {
namespace {

// A socket's path has at most 107 bytes, and gRPC reads it as part of a URI.
bool SuitsASocket(const std::string& folder) {
  return folder.starts_with('/') && !folder.starts_with("//") && folder.size() <= 80 &&
         std::ranges::all_of(folder, [](char c) {
           return absl::ascii_isalnum(c) || c == '/' || c == '.' || c == '_' || c == '-';
         });
}

// Only its owner may enter it.
absl::StatusOr<std::string> MakePrivateFolder() {
  const char* const parents[] = {std::getenv("TMPDIR"), "/tmp", std::getenv("XDG_RUNTIME_DIR")};
  int error = 0;
  for (const char* parent : parents) {
    if (parent == nullptr || !SuitsASocket(parent)) continue;
    std::string folder = std::filesystem::path(parent) / "yoke-XXXXXX";
    if (mkdtemp(folder.data()) != nullptr) return folder;
    error = errno;
  }
  return absl::ErrnoToStatus(error,
                             "cannot make a folder for the workers' socket in TMPDIR or /tmp");
}

class GrpcRankServer final : public RankServer, private internal::Coordination::Service {
 public:
  GrpcRankServer(std::string folder, Interval ranks, Receiver receiver)
      : folder_(std::move(folder)),
        receiver_(std::move(receiver)),
        first_rank_(ranks.begin),
        lines_(ranks.size()) {}

  ~GrpcRankServer() override { Close(); }

  absl::Status Listen() {
    grpc::ServerBuilder builder;
    builder.AddListeningPort(address(), grpc::InsecureServerCredentials());
    builder.SetMaxReceiveMessageSize(-1);
    builder.RegisterService(this);
    server_ = builder.BuildAndStart();
    return server_ ? absl::OkStatus() : absl::UnavailableError("cannot listen on " + address());
  }

  std::string address() const override { return "unix:" + folder_ + "/ranks"; }

  void Send(int rank, std::shared_ptr<const internal::Command> command) override {
    lines_[rank - first_rank_].outbox.Push(std::move(command));
  }

  void Close() override {
    if (server_) server_->Shutdown(std::chrono::system_clock::now());
    server_.reset();
    if (connected_ < std::ssize(lines_)) RemoveFolder();
  }

 private:
  using Stream = grpc::ServerReaderWriter<internal::Command, internal::WorkerMessage>;

  struct Line {
    std::atomic<bool> is_taken = false;
    BlockingQueue<std::shared_ptr<const internal::Command>> outbox;
  };

  grpc::Status Attach(grpc::ServerContext* /*context*/, Stream* stream) override {
    internal::WorkerMessage message;
    const int rank = stream->Read(&message) && message.has_hello() ? message.hello().rank() : -1;
    const int index = rank - first_rank_;
    if (index < 0 || index >= std::ssize(lines_) || lines_[index].is_taken.exchange(true)) {
      return {grpc::StatusCode::INVALID_ARGUMENT, "a stream must begin with a free rank's Hello"};
    }
    // Connections outlive the socket's name, and now not even SIGKILL can leave anything behind.
    if (++connected_ == std::ssize(lines_)) RemoveFolder();

    Line& line = lines_[index];
    std::thread writer([&] {
      while (const auto command = line.outbox.Pop()) stream->Write(**command);
    });
    do {
      receiver_(rank, std::exchange(message, {}));
    } while (stream->Read(&message));
    line.outbox.Close();
    writer.join();
    receiver_(rank, std::nullopt);
    return grpc::Status::OK;
  }

  void RemoveFolder() const {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  const std::string folder_;
  const Receiver receiver_;
  const int first_rank_;
  std::vector<Line> lines_;
  std::atomic<int> connected_ = 0;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RankServer>> RankServer::Start(Interval ranks, Receiver receiver) {
  ASSIGN_OR_RETURN(std::string folder, MakePrivateFolder());
  auto server = std::make_unique<GrpcRankServer>(std::move(folder), ranks, std::move(receiver));
  RETURN_IF_ERROR(server->Listen());
  return server;
}

}  // namespace yoke
