// yoke.v1.Inference without a transport. gRPC, HTTP and `yoke run` all call this.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/frontend.h"
#include "coordinator/service/generation.h"
#include "coordinator/service/model_leases.h"
#include "proto/inference.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

struct ServiceOptions {
  RequestDefaults defaults;
  std::optional<int> max_queue;  // As in EngineOptions, for the requests that wait for a load.
};

// What requests for a model are checked against, whether or not it is loaded.
struct ServedModel {
  int index = 0;
  std::shared_ptr<const Frontend> frontend;
  // Of its latest plan.
  int context = 0;
  int slots = 0;
  int vocabulary = 0;
};

// Any thread may call any method. inference.proto describes the requests and their failures.
class Service {
 public:
  // Starts in STATE_LOADING. Models are numbered in the order of their names.
  explicit Service(std::vector<std::string> names, ServiceOptions options = {});
  explicit Service(const std::string& name) : Service(std::vector{name}) {}

  // For whoever loads the models. Each must be described or made ready before the first is ready.

  // `plan` is the one that a load is expected to have.
  void Describe(int model, std::shared_ptr<const Frontend> frontend, const v1::Plan& plan);
  void SetProgress(const v1::Progress& progress);
  void SetReady(int model, const std::shared_ptr<const Frontend>& frontend, v1::Plan plan,
                std::shared_ptr<Engine> engine, v1::Topology topology = {});
  // As ModelLeases::TakeChange. The three after it report the change's steps.
  std::optional<ModelLeases::Change> TakeChange(
      std::optional<std::chrono::milliseconds> idle_limit);
  void SetUnloaded();  // Once the engine has stopped.
  void SetSwapping(int model);
  void SetLoadFailed(int model, const absl::Status& failure);
  // These refuse new requests, and those that wait for a load. The other open ones end when the
  // engine fails or is stopped.
  void SetFailed(const absl::Status& failure);
  void SetStopping();

  // For the transports.

  const std::vector<std::string>& names() const { return names_; }
  // The model that a request's `model` picks. Fails with NotFound.
  absl::StatusOr<int> IndexOf(const std::string& name) const;
  // Also fails, with Unavailable, if the service takes no requests.
  absl::StatusOr<ServedModel> Find(const std::string& name) const;

  // Works on the caller's thread, which also polls `is_abandoned`, if given, while a grammar
  // compiles. Gives up with Cancelled once that returns true. It causes no load.
  absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Prepare(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned = {}) const;
  // Asks for the prompt's model to be loaded, and to stay so. Does not wait.
  absl::StatusOr<std::shared_ptr<ModelLeases::Lease>> Lease(const PreparedPrompt& prepared) const;
  // Does both, and starts one sample, which must not outlive the service.
  absl::StatusOr<std::unique_ptr<Generation>> Generate(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned = {}) const;
  // The prompt that Generate would read, whatever its length. It may point into `request`.
  absl::StatusOr<Prompt> Render(const v1::GenerateRequest& request) const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) const;

  v1::StatusResponse Status() const;
  // Also has the kernel count the pools' pages, which can take a while, unless it has done so
  // within `tolerated_age`.
  v1::StatusResponse StatusWithPools(std::chrono::seconds tolerated_age = {}) const;
  // The machine as it was when the latest plan was made. Empty until the service is ready.
  v1::Topology Topology() const;
  const Metrics& metrics() const { return *metrics_; }

 private:
  struct PoolCount {
    int64_t load = 0;  // The status's `loads` at the time.
    std::chrono::steady_clock::time_point time;
    std::vector<v1::PoolStatus> pools;
  };

  absl::StatusOr<std::shared_ptr<const PreparedPrompt>> MakePrepared(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const;
  bool HasStopped() const;

  // These need `mutex_`.
  bool is_ending() const { return state_ == v1::STATE_STOPPING || state_ == v1::STATE_FAILED; }
  void MoveTo(v1::State state);
  absl::Status Refusal() const;

  const std::vector<std::string> names_;
  const ServiceOptions options_;
  const std::shared_ptr<Metrics> metrics_ = std::make_shared<Metrics>();
  mutable ModelLeases leases_;

  mutable std::mutex counting_;  // Guards the next one.
  mutable std::optional<PoolCount> last_count_;

  mutable std::mutex mutex_;  // Guards the rest.
  v1::State state_ = v1::STATE_LOADING;
  v1::Progress progress_;
  std::string error_;
  std::vector<ServedModel> models_;
  std::vector<std::string> load_errors_;  // By model, of its latest load.
  int current_ = 0;                       // The model that is being loaded, or was loaded last.
  std::shared_ptr<Engine> engine_;        // Null unless that is loaded.
  v1::Plan plan_;
  v1::Topology topology_;
  v1::StatusResponse totals_;  // The loads, and the counters of the engines that are gone.
};

}  // namespace yoke
