#include "tests/coordinator/engine/rig/engine_rig.h"

#include <memory>
#include <utility>

#include "common/model/model_spec.h"
#include "coordinator/plan/planner.h"
#include "coordinator/topology/discover.h"

namespace yoke::testing {
namespace {

template <typename T>
T OrDie(absl::StatusOr<T> result) {
  if (!result.ok()) std::fprintf(stderr, "%s\n", result.status().ToString().c_str());
  YOKE_CHECK(result.ok());
  return *std::move(result);
}

}  // namespace

EngineOptions ReferenceEngine(PlanOptions plan_options, const std::string& model) {
  plan_options.devices = "cpu";
  const std::string path = "tests/data/reference/" + model + ".gguf";
  return {.model_path = path,
          .plan = OrDie(MakePlan(OrDie(DiscoverTopology()), OrDie(OpenModel(path)), plan_options)),
          .workers = {.program = YOKE_WORKER}};
}

Client::Client(Engine& engine, TokenRequest request) {
  struct State {
    TokenUpdate all;
    bool has_started = false;
    std::promise<void> started;
    std::promise<TokenUpdate> ended;
  };
  const auto state = std::make_shared<State>();
  started_ = state->started.get_future();
  ended_ = state->ended.get_future();
  id_ = OrDie(engine.Submit(std::move(request), [state](const TokenUpdate& update) {
    TokenUpdate& all = state->all;
    all.prompt_scores.insert(all.prompt_scores.end(), update.prompt_scores.begin(),
                             update.prompt_scores.end());
    all.tokens.insert(all.tokens.end(), update.tokens.begin(), update.tokens.end());
    all.ending = update.ending;
    all.failure = update.failure;
    if (!std::exchange(state->has_started, true)) state->started.set_value();
    if (update.ending) state->ended.set_value(all);
  }));
}

std::vector<int32_t> Client::AwaitTokens() const {
  std::vector<int32_t> tokens;
  for (const ScoredToken& drawn : AwaitEnd().tokens) tokens.push_back(drawn.token);
  return tokens;
}

}  // namespace yoke::testing
