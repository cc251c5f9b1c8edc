// Real workers on CPU ranks, with a reference model.
#pragma once

#include <future>
#include <string>
#include <vector>

#include "coordinator/engine/engine.h"
#include "coordinator/plan/options.h"

namespace yoke::testing {

// Planned for this machine's cores. `model` is a name in tests/data/reference.
EngineOptions ReferenceEngine(PlanOptions plan_options, const std::string& model = "qwen3moe");

// Submits a request, and gathers its updates into one.
class Client {
 public:
  Client(Engine& engine, TokenRequest request);

  RequestId id() const { return id_; }
  void AwaitFirstUpdate() const { started_.wait(); }
  const TokenUpdate& AwaitEnd() const { return ended_.get(); }
  std::vector<int32_t> AwaitTokens() const;

 private:
  RequestId id_ = 0;
  std::shared_future<void> started_;
  std::shared_future<TokenUpdate> ended_;
};

}  // namespace yoke::testing
