// Runs the workers of a host that has joined, as its coordinator commands. Workers talk only to a
// private socket of their own host, so they never hold the cluster key.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "common/files/file_watch.h"
#include "coordinator/supervisor/host_workers.h"
#include "coordinator/topology/claims.h"
#include "proto/cluster.pb.h"

namespace yoke {

// A host's own copy of the coordinator's model.
struct LocalModel {
  std::string path;
  std::string mmproj_path;  // May be empty.
  std::string draft_head;   // As in Plan. May be empty.
  internal::ModelFingerprint fingerprint;
  FileWatch files;  // Since before the fingerprint was taken.
};

// For one thread, which must outlive the workers.
class Relay {
 public:
  // Called from several threads at once. It may block.
  using Sender = std::function<void(const internal::HostMessage&)>;

  // `model` must outlive this.
  Relay(LocalModel& model, NetworkInterface network, Sender send,
        std::function<void(std::string_view)> log)
      : model_(model), network_(std::move(network)), send_(std::move(send)), log_(std::move(log)) {}
  ~Relay() { StopWorkers(); }

  // These two fail if the model's files have changed, and then the host must leave.
  absl::Status Obey(internal::HostCommand command);
  // Reports the workers that have exited. Call it often.
  absl::Status Poll();

 private:
  void StartWorkers(internal::StartWorkers start);
  void StopWorkers();
  void Forward(int64_t generation, int rank, std::optional<internal::WorkerMessage> message) const;

  LocalModel& model_;
  const NetworkInterface network_;
  const Sender send_;
  const std::function<void(std::string_view)> log_;

  int64_t generation_ = 0;
  Claims claims_;
  std::unique_ptr<HostWorkers> workers_;
};

}  // namespace yoke
