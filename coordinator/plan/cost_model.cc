#include "coordinator/plan/cost_model.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"
#include "common/model/flow.h"
#include "common/model/rank_layout.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/op_times.h"
#include "coordinator/plan/placement.h"
#include "coordinator/scheduler/pipelining.h"

namespace yoke {
namespace {

constexpr int kDecodeContexts[] = {256, 4096, 32768};
constexpr int kPromptTokens = 1024;
constexpr int kReplyTokens = 512;
constexpr int kTurnContext = (kConversationPerPromptToken + 1) * kPromptTokens + kReplyTokens;

// About how many standard deviations the largest of so many draws lies above their mean.
double ExcessOfBusiest(size_t ranks) {
  return std::max(std::sqrt(2 * std::log(static_cast<double>(ranks))) - 0.36, 0.0);
}

// A step's report comes when its token does, so the coordinator preempts the first stage, unless a
// later stage leaves it idle cores on its host.
double ControlSeconds(const v1::Rates& rates, const v1::Plan& plan) {
  return plan.split() == "layer" && RanksOfHost(plan, 0).size() > 1 ? 0 : rates.control_seconds();
}

class CostModel {
 public:
  CostModel(const PlanInputs& inputs, const v1::Plan& plan)
      : model_(inputs.model),
        plan_(plan),
        flow_(FlowOf(plan)),
        shared_flow_(SharedFlowOf(plan)),
        speeds_(RankSpeeds(inputs.topology, inputs.rates, plan)),
        exchanges_(inputs, plan),
        control_seconds_(ControlSeconds(inputs.rates, plan)) {
    ranks_.reserve(plan.ranks_size());
    for (int rank = 0; rank < plan.ranks_size(); ++rank) {
      ranks_.emplace_back(model_, plan, rank, speeds_[rank], exchanges_);
    }
  }

  // Each block takes as long as its slowest owner. Of a batch in two halves, the computing of each
  // hides the other's exchange.
  v1::DecodeStep Step(const Chunk& whole) const {
    const int parts = FlowOn(whole.path).OverlapsExchanges(static_cast<int>(whole.rows)) ? 2 : 1;
    const double rows = whole.rows / parts;
    const Chunk chunk = {rows, whole.position + (whole.rows - rows) / 2, whole.path};
    std::vector<double> alone(ranks_.size());
    double path = 0;
    double exchanges = 0;
    const std::vector<Block>& blocks = FlowOn(chunk.path).blocks;
    for (size_t block = 0; block < blocks.size(); ++block) {
      const double excess = ExcessOfBusiest(blocks[block].owners.size());
      OpTimes::Cost slowest;
      for (size_t rank = 0; rank < ranks_.size(); ++rank) {
        const Program& program = ranks_[rank].Forward(chunk.path);
        OpTimes::Cost cost = ranks_[rank].Segment(program, block, chunk);
        alone[rank] += parts * cost.seconds;
        if (excess > 0) cost = ranks_[rank].Segment(program, block, chunk, excess);
        slowest.seconds = std::max(slowest.seconds, cost.seconds);
        slowest.exchange_seconds = std::max(slowest.exchange_seconds, cost.exchange_seconds);
      }
      path += parts * slowest.seconds;
      exchanges += parts * std::max(slowest.exchange_seconds - (parts - 1) * slowest.seconds, 0.0);
    }
    double slowest_head = 0;
    for (const int rank : flow_.head_owners) {
      const double head = ranks_[rank].Segment(ranks_[rank].layout().head, 0, {}).seconds;
      alone[rank] += head;
      slowest_head = std::max(slowest_head, head);
    }
    const OpTimes& sampler = ranks_[flow_.sampler()];
    if (flow_.head_owners.size() > 1) {
      exchanges +=
          exchanges_.Seconds({Exchange::Kind::kSend, flow_.head_owners.back(), flow_.sampler()},
                             kWordBytes / 2.0 * model_.vocabulary);
    }
    const double sampling = sampler.Segment(sampler.layout().head, kSamplingSegment, {}).seconds;
    alone[flow_.sampler()] += sampling;
    exchanges += exchanges_.Seconds(flow_.tokens, kSampledTokenBytes) + control_seconds_;

    v1::DecodeStep step;
    step.set_context(static_cast<int>(whole.position));
    step.set_seconds(path + slowest_head + sampling + exchanges);
    step.mutable_compute_seconds()->Add(alone.begin(), alone.end());
    step.set_exchange_seconds(exchanges);
    return step;
  }

  double PrefillSeconds(int position, int tokens) const {
    if (plan_.prompt_options().empty()) {
      const int rows = flow_.stages > 1
                           ? PipelinedRows(tokens, flow_.stages, FewestPipelinedRows(OnGpus(plan_)))
                           : tokens;
      return PrefillSeconds(position, tokens, v1::PROMPT_PATH_CPU,
                            std::min(rows, plan_.step_rows()));
    }
    double best = HUGE_VAL;
    for (const v1::PromptOption& option : plan_.prompt_options()) {
      best = std::min(best, PrefillSeconds(position, tokens, option.path(), option.chunk_rows()));
    }
    return best;
  }

  // Once a pipeline is full, it ends a chunk as often as its slowest stage does.
  double PrefillSeconds(int position, int tokens, v1::PromptPath path, int most_rows) const {
    const int stages = FlowOn(path).stages;
    const double chunks = DivideUp(tokens, most_rows);
    const double rows = tokens / chunks;
    const v1::DecodeStep step = Step({rows, position + (tokens - rows) / 2, path});
    const double interval = stages > 1 ? std::ranges::max(step.compute_seconds()) +
                                             step.exchange_seconds() / (stages - 1)
                                       : step.seconds();
    return step.seconds() + (chunks - 1) * interval;
  }

  void ListFigures(v1::Prediction& prediction) const {
    const auto add = [&](const std::string& name, Rate rate, const char* unit) {
      v1::Figure& figure = *prediction.add_figures();
      figure.set_name(name);
      figure.set_value(rate.value);
      figure.set_unit(unit);
      figure.set_measured(rate.measured);
    };
    for (int rank = 0; rank < plan_.ranks_size(); ++rank) {
      const RankSpeed& speed = speeds_[rank];
      const v1::MemoryBudget& memory = plan_.ranks(rank).memory();
      const std::string of = absl::StrCat(" of rank ", rank);
      if (OnGpus(plan_)) {
        add("VRAM" + of, speed.weight_bytes_per_second, "bytes/s");
        add("PCIe" + of, speed.pcie_bytes_per_second, "bytes/s");
      }
      add("RAM" + of, speed.ram_bytes_per_second, "bytes/s");
      add("arithmetic" + of, speed.operations_per_second, "operations/s");
      add("kernel start" + of, speed.kernel_seconds, "s");
      add("memory latency" + of, speed.round_trip_seconds, "s");
      if (plan_.ranks(rank).tiers().has_cache())
        add("cores" + of, speed.cores_bytes_per_second, "bytes/s");
      if (memory.spilled_file_bytes() > 0) add("disk" + of, {kFileBytesPerSecond}, "bytes/s");
    }
    const int hosts = CountHosts(plan_);
    for (int host = 0; host < hosts; ++host) {
      if (RanksOfHost(plan_, host).size() == 1) continue;
      const std::string of = hosts > 1 ? absl::StrCat(" of host ", host) : "";
      add("sum latency" + of, exchanges_.within(host).latency_seconds, "s");
      if (const Rate direct = exchanges_.within(host).direct_seconds; direct.value > 0) {
        add("direct sum latency" + of, direct, "s");
      }
      add("sum bandwidth" + of, exchanges_.within(host).bytes_per_second, "bytes/s");
    }
    for (int host = 0; host < (hosts > 2 ? hosts : hosts - 1); ++host) {
      const int next = (host + 1) % hosts;
      const std::string of = absl::StrCat(" of hosts ", host, " and ", next);
      add("network latency" + of, exchanges_.Between(host, next).latency_seconds, "s");
      add("network bandwidth" + of, exchanges_.Between(host, next).bytes_per_second, "bytes/s");
    }
    if (control_seconds_ > 0) add("control messages", {control_seconds_, true}, "s");
  }

 private:
  const Flow& FlowOn(v1::PromptPath path) const {
    return path == v1::PROMPT_PATH_SHARED && shared_flow_ ? *shared_flow_ : flow_;
  }

  const ModelSpec& model_;
  const v1::Plan& plan_;
  const Flow flow_;
  const std::optional<Flow> shared_flow_;
  const std::vector<RankSpeed> speeds_;
  const ExchangeTimes exchanges_;
  const double control_seconds_;
  std::vector<OpTimes> ranks_;
};

}  // namespace

v1::Prediction Predict(const PlanInputs& inputs, const v1::Plan& plan) {
  const CostModel costs(inputs, plan);
  const auto decode = [&](int context) { return costs.Step({1, static_cast<double>(context)}); };
  v1::Prediction prediction;
  for (const int context : kDecodeContexts) {
    if (context > plan.context() && !prediction.decode_steps().empty()) break;
    *prediction.add_decode_steps() = decode(std::min(context, plan.context()));
  }
  const int context = std::min(plan.context(), kTurnContext);
  const int prompt = DivideUp(kPromptTokens * context, kTurnContext);
  const int reply = DivideUp(kReplyTokens * context, kTurnContext);
  const int conversation = kConversationPerPromptToken * prompt;
  prediction.set_prompt_tokens(prompt);
  prediction.set_prompt_seconds(costs.PrefillSeconds(conversation, prompt));
  prediction.set_reply_tokens(reply);
  prediction.set_request_seconds(prediction.prompt_seconds() +
                                 reply * decode(conversation + prompt).seconds());
  costs.ListFigures(prediction);
  return prediction;
}

double PredictDecodeSeconds(const PlanInputs& inputs, const v1::Plan& plan, int context) {
  return CostModel(inputs, plan).Step({1, static_cast<double>(context)}).seconds();
}

double PredictPrefillSeconds(const PlanInputs& inputs, const v1::Plan& plan, int tokens) {
  return CostModel(inputs, plan).PrefillSeconds(0, tokens);
}

void TimePromptOptions(const PlanInputs& inputs, v1::Plan& plan) {
  const CostModel costs(inputs, plan);
  for (v1::PromptOption& option : *plan.mutable_prompt_options()) {
    for (int tokens = 1; tokens / 2 <= std::max(plan.context(), plan.step_rows()); tokens *= 2) {
      option.add_seconds(costs.PrefillSeconds(0, tokens, option.path(), option.chunk_rows()));
    }
  }
}

}  // namespace yoke
