#include "coordinator/plan/cost_model.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/architectures/flow.h"
#include "common/architectures/rank_layout.h"
#include "common/arithmetic.h"
#include "coordinator/plan/tier_costs.h"
#include "coordinator/scheduler/pipelining.h"

namespace yoke {
namespace {

constexpr int kDecodeContexts[] = {256, 4096, 32768};
constexpr int kPromptTokens = 4096;
constexpr int kPromptTokensPerReplyToken = 8;

constexpr double kFloatBytes = 4;

// Of a sum's latency, what an exchange that goes only one way takes.
constexpr double kOneWayPart = 0.6;

// A decode kernel is too short to fill a large card, so beside its bytes it costs a chain of reads
// that each wait for the last. These were fitted to the kernels' times on Hopper.
struct KernelKind {
  double round_trips;
  double part_of_bandwidth;
};
constexpr KernelKind kProduct = {3, 1};
constexpr KernelKind kAttention = {7, 0.7};
constexpr KernelKind kExpertProduct = {6.5, 0.7};
constexpr KernelKind kSampling = {35, 1};
constexpr KernelKind kEmbedding = {60, 1};  // With all else that starts a step.

// Consecutive tokens of one sequence.
struct Chunk {
  double rows = 1;
  double position = 0;
  v1::PromptPath path = v1::PROMPT_PATH_CPU;
};

struct Matrices {
  double bytes = 0;
  double weights = 0;

  Matrices(std::initializer_list<Window> windows) {
    for (const Window& window : windows) {
      bytes += static_cast<double>(window.bytes());
      weights += static_cast<double>(window.rows) * window.columns;
    }
  }
};

// The seconds that one rank works on its share of each part of the model.
class RankCosts {
 public:
  RankCosts(const ModelSpec& model, const v1::Plan& plan, const v1::RankPlan& rank,
            const RankSpeed& speed)
      : model_(model),
        speed_(speed),
        layout_(*LayOutRank(model, plan, rank)),
        tiers_(plan, rank, layout_, speed) {}

  // `index` counts as in Flow::blocks. `excess` is how many standard deviations more than its mean
  // share of the routed rows the rank gets.
  double Block(int index, Chunk chunk, double excess) const {
    if (index == 0) return Kernel(kEmbedding, 0, 0);
    const int layer = (index - 1) / 2;
    if (index % 2 == 1) return Mixer(weights_.layers[layer], chunk);
    return model_.experts > 0 ? Experts(layer, chunk, excess)
                              : Dense(weights_.layers[layer].dense, chunk);
  }

  double Head() const {
    const Window& head = model_.head.empty() ? model_.embedding : model_.head;
    return Product({head.CutRows(weights_.vocabulary)}, {});
  }

  double Sampling() const { return Kernel(kSampling, kFloatBytes * model_.vocabulary, 0); }

 private:
  double Kernel(KernelKind kind, double bytes, double operations) const {
    return speed_.kernel_seconds.value + kind.round_trips * speed_.round_trip_seconds.value +
           std::max(bytes / (kind.part_of_bandwidth * speed_.weight_bytes_per_second.value),
                    operations / speed_.operations_per_second.value);
  }

  double Product(const Matrices& matrices, Chunk chunk) const {
    return Kernel(kProduct, matrices.bytes, 2 * chunk.rows * matrices.weights);
  }

  // Each product has about one light op beside it, and those pass over the rows a few times.
  double ProductsAndRowOps(const Products& products, Chunk chunk) const {
    constexpr double kPasses = 4;
    if (products.count == 0) return 0;
    const double row_bytes = kFloatBytes * (layout_.widths.residual + layout_.widths.working / 2.0);
    return Kernel(kProduct, static_cast<double>(products.bytes),
                  2 * chunk.rows * static_cast<double>(products.weights)) +
           Kernel(kProduct, kPasses * chunk.rows * row_bytes, 0) +
           2 * (products.count - 1) * Kernel(kProduct, 0, 0);
  }

  // `heads` each multiply `vectors` of `width`, which are read `reads` times.
  double Reading(double vectors, int width, int heads, double reads, Chunk chunk) const {
    const auto bytes =
        static_cast<double>(KvBytes(layout_.kv_type, kPageTokens, width)) / kPageTokens;
    return Kernel(kAttention, reads * vectors * bytes, 2 * chunk.rows * vectors * width * heads);
  }

  double Choosing(double entries, Chunk chunk) const {
    return Reading(entries, model_.index.head_width, model_.index.heads, 1, chunk) +
           Kernel(kAttention, 0, 0);
  }

  double Mixer(const LayerLayout& layer, Chunk chunk) const {
    const double tokens = chunk.position + chunk.rows / 2;
    const int width = model_.head_width;
    const AttentionShare& share = layer.attention;
    const double dense =
        Reading(2 * tokens, width, share.heads.size(), share.kv_heads.size(), chunk);
    if (!model_.gates_heads && model_.streams.count == 1) {
      return Product({share.query.source, share.key.source, share.value.source}, chunk) + dense +
             Product({share.output.source}, chunk);
    }
    const double seconds = ProductsAndRowOps(layer.mixer_products, chunk);
    const double chosen = model_.index.chosen;
    if (const int heads = layer.delta.value_heads; heads > 0) {
      const double state = 1.0 * heads * model_.delta.head_width * model_.delta.head_width;
      return seconds + Kernel(kAttention, 2 * kFloatBytes * state, 8 * chunk.rows * state);
    }
    if (const CompressedShare& compressed = layer.compressed; !compressed.heads.empty()) {
      const double entries = compressed.ratio > 0 ? tokens / compressed.ratio : 0;
      const bool is_indexed = !compressed.index_query.source.empty();
      const double keys =
          model_.compressed.window + (is_indexed ? std::min(entries, chosen) : entries);
      return seconds + Reading(2 * keys, width, compressed.heads.size(), chunk.rows / 2, chunk) +
             (is_indexed ? Choosing(entries, chunk) : 0);
    }
    if (share.index.ratio == 0) return seconds + dense;
    return seconds + Choosing(tokens / share.index.ratio, chunk) +
           Reading(2 * std::min(tokens, chosen * share.index.ratio), width, share.heads.size(),
                   chunk.rows * share.kv_heads.size(), chunk);
  }

  double Dense(const DenseShare& share, Chunk chunk) const {
    return Product({share.gate.source, share.up.source}, chunk) +
           Product({share.down.source}, chunk);
  }

  double Experts(int layer, Chunk chunk, double excess) const {
    const ExpertsShare& share = weights_.layers[layer].experts;
    const double beside = ProductsAndRowOps(weights_.layers[layer].dense_products, chunk);
    if (share.columns.empty()) return beside;
    const double held =
        (chunk.path == v1::PROMPT_PATH_SHARED ? share.shared : share.experts).size();
    const double part = held / model_.experts;
    const double all_pairs = chunk.rows * model_.experts_per_row;
    const double pairs =
        std::min(all_pairs * part + excess * std::sqrt(all_pairs * part * (1 - part)), all_pairs);
    // One row's experts all differ, while several rows may choose the same.
    const double experts =
        chunk.rows == 1 ? std::min(pairs, held) : held * -std::expm1(-pairs / held);

    const GatedSpec expert = model_.layers[layer].experts.front().Cut(share.columns);
    double seconds = Product({share.router.source}, chunk);
    for (const Matrices& each : {Matrices{expert.gate, expert.up}, Matrices{expert.down}}) {
      seconds += Kernel(kExpertProduct, experts * each.bytes, 2 * pairs * each.weights);
    }
    return beside + seconds +
           tiers_.LayerSeconds(share, {chunk.path, static_cast<int>(chunk.rows), experts, pairs,
                                       beside + Mixer(weights_.layers[layer], chunk), seconds});
  }

  const ModelSpec& model_;
  RankSpeed speed_;
  const RankLayout layout_;
  const WeightsLayout& weights_ = layout_.weights;
  TierCosts tiers_;
};

// About how many standard deviations the largest of so many draws lies above their mean.
double ExcessOfBusiest(size_t ranks) {
  return std::max(std::sqrt(2 * std::log(static_cast<double>(ranks))) - 0.36, 0.0);
}

class CostModel {
 public:
  CostModel(const PlanInputs& inputs, const v1::Plan& plan)
      : model_(inputs.model),
        plan_(plan),
        flow_(FlowOf(plan)),
        shared_flow_(SharedFlowOf(plan)),
        speeds_(RankSpeeds(inputs.topology, inputs.rates, plan)),
        sums_(SpeedOfSums(inputs.topology, inputs.rates, plan)) {
    for (int rank = 0; rank < plan.ranks_size(); ++rank) {
      ranks_.emplace_back(model_, plan, plan.ranks(rank), speeds_[rank]);
    }
  }

  // Each block takes as long as its slowest holder.
  v1::DecodeStep Step(Chunk chunk) const {
    std::vector<double> alone(ranks_.size());
    double path = 0;
    double exchanges = 0;
    for (int index = 0; const auto& [holders, after, holders_go_on] : FlowOn(chunk.path).blocks) {
      const double excess = ExcessOfBusiest(holders.size());
      double slowest = 0;
      for (const int rank : holders) {
        alone[rank] += ranks_[rank].Block(index, chunk, 0);
        slowest = std::max(slowest, ranks_[rank].Block(index, chunk, excess));
      }
      path += slowest;
      exchanges += Transfer(after, kFloatBytes * chunk.rows *
                                       (holders_go_on ? model_.hidden : model_.residual_width()));
      ++index;
    }
    double slowest_head = 0;
    for (const int rank : flow_.head_holders) {
      alone[rank] += ranks_[rank].Head();
      slowest_head = std::max(slowest_head, ranks_[rank].Head());
    }
    if (flow_.head_holders.size() > 1) {
      exchanges += Transfer({Exchange::Kind::kSend}, kFloatBytes * model_.vocabulary / 2);
    }
    const double sampling = ranks_[flow_.sampler()].Sampling();
    alone[flow_.sampler()] += sampling;
    exchanges += Transfer(flow_.tokens, kSampledTokenBytes);

    v1::DecodeStep step;
    step.set_context(static_cast<int>(chunk.position));
    step.set_seconds(path + slowest_head + sampling + exchanges);
    step.mutable_compute_seconds()->Add(alone.begin(), alone.end());
    step.set_exchange_seconds(exchanges);
    return step;
  }

  double PromptSeconds(int tokens) const {
    if (plan_.prompt_options().empty()) {
      const int rows = flow_.stages > 1
                           ? PipelinedRows(tokens, flow_.stages, FewestPipelinedRows(on_gpus()))
                           : tokens;
      return PromptSeconds(tokens, v1::PROMPT_PATH_CPU, std::min(rows, plan_.step_rows()));
    }
    double best = HUGE_VAL;
    for (const v1::PromptOption& option : plan_.prompt_options()) {
      best = std::min(best, PromptSeconds(tokens, option.path(), option.chunk_rows()));
    }
    return best;
  }

  // Once a pipeline is full, it ends a chunk as often as its slowest stage does.
  double PromptSeconds(int tokens, v1::PromptPath path, int most_rows) const {
    const int stages = FlowOn(path).stages;
    const double chunks = DivideUp(tokens, most_rows);
    const double rows = tokens / chunks;
    const v1::DecodeStep step = Step({rows, (tokens - rows) / 2, path});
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
      if (on_gpus()) {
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
    if (plan_.ranks_size() == 1) return;
    add("sum latency", sums_.latency_seconds, "s");
    add("sum bandwidth", sums_.bytes_per_second, "bytes/s");
  }

 private:
  bool on_gpus() const { return plan_.ranks(0).gpu() >= 0; }

  const Flow& FlowOn(v1::PromptPath path) const {
    return path == v1::PROMPT_PATH_SHARED && shared_flow_ ? *shared_flow_ : flow_;
  }

  double Transfer(const Exchange& exchange, double bytes) const {
    if (exchange.kind == Exchange::Kind::kNone) return 0;
    const double part = exchange.kind == Exchange::Kind::kSum ? 1 : kOneWayPart;
    return part * sums_.latency_seconds.value + bytes / sums_.bytes_per_second.value;
  }

  const ModelSpec& model_;
  const v1::Plan& plan_;
  const Flow flow_;
  const std::optional<Flow> shared_flow_;
  const std::vector<RankSpeed> speeds_;
  const SumSpeed sums_;
  std::deque<RankCosts> ranks_;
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
  const int prompt = std::min(kPromptTokens, DivideUp(inputs.WantedContext(), 2));
  const int reply = DivideUp(prompt, kPromptTokensPerReplyToken);
  prediction.set_prompt_tokens(prompt);
  prediction.set_prompt_seconds(costs.PromptSeconds(prompt));
  prediction.set_reply_tokens(reply);
  prediction.set_request_seconds(prediction.prompt_seconds() + reply * decode(prompt).seconds());
  costs.ListFigures(prediction);
  return prediction;
}

void TimePromptOptions(const PlanInputs& inputs, v1::Plan& plan) {
  const CostModel costs(inputs, plan);
  for (v1::PromptOption& option : *plan.mutable_prompt_options()) {
    for (int tokens = 1; tokens / 2 <= std::max(plan.context(), plan.step_rows()); tokens *= 2) {
      option.add_seconds(costs.PromptSeconds(tokens, option.path(), option.chunk_rows()));
    }
  }
}

}  // namespace yoke
