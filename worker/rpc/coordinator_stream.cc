#include "worker/rpc/coordinator_stream.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <mutex>

#include "proto/worker.grpc.pb.h"

namespace yoke {
namespace {

std::shared_ptr<grpc::Channel> MakeChannel(const std::string& address) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);  // A step may admit several whole contexts.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  return grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments);
}

class GrpcStream final : public CoordinatorStream {
 public:
  explicit GrpcStream(const std::string& address)
      : stub_(MakeChannel(address)), stream_(stub_.Attach(&context_)) {}

  std::optional<internal::Command> Read() override {
    internal::Command command;
    if (!stream_->Read(&command)) return std::nullopt;
    return command;
  }

  void Write(const internal::WorkerMessage& message) override {
    const std::lock_guard lock(write_mutex_);
    is_open_ = is_open_ && stream_->Write(message);
  }

 private:
  internal::Coordination::Stub stub_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientReaderWriter<internal::WorkerMessage, internal::Command>> stream_;
  std::mutex write_mutex_;
  bool is_open_ = true;  // Guarded by write_mutex_.
};

}  // namespace

std::unique_ptr<CoordinatorStream> CoordinatorStream::Open(const std::string& address, int rank) {
  auto stream = std::make_unique<GrpcStream>(address);
  internal::WorkerMessage hello;
  hello.mutable_hello()->set_rank(rank);
  stream->Write(hello);
  return stream;
}

}  // namespace yoke
