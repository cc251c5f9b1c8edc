// yoke.v1.Inference without a transport. gRPC, HTTP and `yoke run` all call this.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "coordinator/chat/text_model.h"
#include "coordinator/engine/engine.h"
#include "coordinator/service/constraint.h"
#include "coordinator/service/generation.h"
#include "coordinator/service/message_images.h"
#include "proto/inference.pb.h"
#include "proto/topology.pb.h"

namespace yoke {

// Any thread may call any method. inference.proto describes the requests and their failures.
class Service {
 public:
  // Starts in STATE_LOADING.
  explicit Service(const std::string& model_name);

  void SetProgress(const v1::Progress& progress);
  void SetReady(TextModel text, v1::Plan plan, std::shared_ptr<Engine> engine,
                v1::Topology topology = {}, ImageInput images = {});
  // These refuse new requests. Open ones end when the engine fails or is stopped.
  void SetFailed(const absl::Status& failure);
  void SetStopping();

  // Works on the caller's thread, which also polls `is_abandoned`, if given, while a grammar
  // compiles. Gives up with Cancelled once that returns true.
  absl::StatusOr<std::shared_ptr<const PreparedPrompt>> Prepare(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned = {}) const;
  // Prepares the request, and starts one sample.
  absl::StatusOr<std::unique_ptr<Generation>> Generate(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned = {}) const;
  // The prompt that Generate would read, whatever its length. It may point into `request`.
  absl::StatusOr<Prompt> Render(const v1::GenerateRequest& request) const;
  absl::StatusOr<Tokenizer> GetTokenizer() const;
  absl::StatusOr<v1::TokenizeResponse> Tokenize(const v1::TokenizeRequest& request) const;
  v1::StatusResponse Status() const;
  // Also has the kernel count the pools' pages, which can take a while, unless it has done so
  // within `tolerated_age`.
  v1::StatusResponse StatusWithPools(std::chrono::seconds tolerated_age = {}) const;
  // The machine as it was when the plan was made. Empty until the service is ready.
  v1::Topology Topology() const;
  const Metrics& metrics() const { return *metrics_; }

  const std::string& model_name() const { return model_name_; }

 private:
  struct Model {
    TextModel text;
    ConstraintCompiler constraints;
    v1::Plan plan;
    std::shared_ptr<Engine> engine;
    v1::Topology topology;
    ImageInput images;
  };

  struct PoolCount {
    std::chrono::steady_clock::time_point time;
    std::vector<v1::PoolStatus> pools;
  };

  absl::StatusOr<std::shared_ptr<const Model>> ReadyModel() const;
  absl::StatusOr<std::shared_ptr<const PreparedPrompt>> MakePrepared(
      const v1::GenerateRequest& request, const std::function<bool()>& is_abandoned) const;

  const std::string model_name_;
  const std::shared_ptr<Metrics> metrics_ = std::make_shared<Metrics>();

  mutable std::mutex counting_;  // Guards the next one.
  mutable std::optional<PoolCount> last_count_;

  mutable std::mutex mutex_;  // Guards the rest.
  v1::State state_ = v1::STATE_LOADING;
  v1::Progress progress_;
  std::string error_;
  std::shared_ptr<const Model> model_;
};

}  // namespace yoke
