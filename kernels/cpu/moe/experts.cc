// Routing, and the experts' grouped GEMM. Rows are sorted by expert, so that the rows of a prefill
// chunk share each expert's unpacked weights.
#include <array>
#include <cmath>
#include <functional>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/gemm/tiling.h"
#include "kernels/rowwise/row_op.h"
#include "kernels/sampling_math.h"

namespace yoke::cpu {
namespace {

// A row with one of its experts.
struct Pair {
  int32_t row;
  float weight;
};

// Consecutive sorted pairs of one expert, few enough for an output tile.
struct Bundle {
  int32_t expert;
  int32_t first;
  int32_t count;
};

static_assert(sizeof(Choice) <= kEntryBytes && sizeof(Pair) <= kEntryBytes &&
              sizeof(Bundle) <= kEntryBytes);

void ChooseExperts(std::span<const float> logits, std::span<Choice> choices) {
  std::array<uint64_t, kMaxExperts> keys;
  for (int i = 0; i < std::ssize(logits); ++i) keys[i] = RankKey(logits[i], i);
  std::partial_sort(keys.begin(), keys.begin() + choices.size(), keys.begin() + logits.size(),
                    std::greater<>());
  float total = 0;
  for (size_t i = 0; i < choices.size(); ++i) {
    choices[i] = {KeyIndex(keys[i]), std::exp(KeyValue(keys[i]) - KeyValue(keys[0]))};
    total += choices[i].weight;
  }
  for (Choice& choice : choices) choice.weight /= total;
}

// Sorts by counting, and returns the number of bundles.
int SortByExpert(std::span<const Choice> choices, int experts, int per_row, Pair* sorted,
                 Bundle* bundles) {
  std::array<int, kMaxExperts> next = {};
  for (const Choice& choice : choices) {
    if (choice.expert >= 0) ++next[choice.expert];
  }
  int bundle_count = 0;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int end = first + next[expert];
    next[expert] = first;
    for (; first < end; first += bundles[bundle_count++].count) {
      bundles[bundle_count] = {expert, first, std::min(kMaxTaskRows, end - first)};
    }
  }
  for (int i = 0; i < std::ssize(choices); ++i) {
    if (choices[i].expert >= 0)
      sorted[next[choices[i].expert]++] = {i / per_row, choices[i].weight};
  }
  return bundle_count;
}

// Its matrices have no rows if the expert is not here.
HostExpert Locate(const Experts& experts, int id, int hidden) {
  if (id < experts.first || id >= experts.end) return {};
  if (experts.hosted != nullptr) return experts.hosted[id];
  const std::byte* slot = experts.slots[id];
  if (slot == nullptr) return {};
  const auto part = [&](const ExpertPart& part, int rows, int columns) {
    return OnHost({slot + part.offset_bytes, part.type, rows, columns});
  };
  return {part(experts.gate, experts.width, hidden), part(experts.up, experts.width, hidden),
          part(experts.down, hidden, experts.width)};
}

}  // namespace

Routing CpuOps::Route(const Batch& batch, const Normed& input, const Router& router) {
  const int experts = router.logits.rows;
  const int per_row = router.rule.top_k;
  YOKE_CHECK(experts <= std::min(work_.limits.experts, kMaxExperts));
  YOKE_CHECK(per_row <= std::min(work_.limits.experts_per_row, experts));
  const ScratchLayout& layout = work_.layout;
  const Rows logits = {work_.At<float>(layout.router_logits), experts};
  const auto prepare = [&](const float* weights) {
    return Prepare(work_, batch.rows, {input.rows, weights, input.epsilon, input.divides},
                   work_.At<float>(layout.routed), !IsFloat(router.logits.type));
  };
  Activations normed = prepare(router.norm != nullptr ? router.norm : input.weights);
  MultiplyAll(work_, batch.rows, normed, {&router.logits, 1}, logits);
  if (router.norm != nullptr) normed = prepare(input.weights);
  if (router.logit_bias != nullptr) Apply(batch, rowwise::AddBiases{logits, router.logit_bias});
  if (router.rule.score != RouterScore::kSoftmax) {
    Apply(batch, rowwise::Rescore{logits, router.rule, router.selection});
  }

  const std::span choices(work_.At<Choice>(layout.choices), size_t{1} * batch.rows * per_row);
  work_.ForEachRow(batch.rows, [&](int row) {
    const std::span<Choice> own = choices.subspan(size_t{1} * row * per_row, per_row);
    if (batch.places[row].slot < 0) {
      std::fill(own.begin(), own.end(), Choice{-1, 0});
    } else {
      ChooseExperts({RowOf(logits, row), static_cast<size_t>(experts)}, own);
    }
  });
  return RouteAs(choices, normed.floats, experts, per_row);
}

Routing CpuOps::RouteAs(std::span<const Choice> choices, Rows normed, int experts,
                        int experts_per_row) {
  bundle_count_ =
      SortByExpert(choices, experts, experts_per_row, work_.At<Pair>(work_.layout.sorted_choices),
                   work_.At<Bundle>(work_.layout.bundles));
  return {{normed.data, normed.width}, experts, experts_per_row};
}

// The operand has a row for each sorted pair.
Operand CpuOps::MoeGateUp(const Batch& batch, const Routing& routing, const Experts& experts) {
  YOKE_CHECK(experts.width <= work_.limits.expert_width);
  const Activations input = Prepare(work_, batch.rows, RowsOf(routing.input),
                                    !IsFloat(experts.gate.type) || !IsFloat(experts.up.type));
  const auto* sorted = work_.At<Pair>(work_.layout.sorted_choices);
  const auto* bundles = work_.At<Bundle>(work_.layout.bundles);
  for (int i = 0; experts.uses != nullptr && i < bundle_count_; ++i) {
    experts.uses[bundles[i].expert] += bundles[i].count;
  }
  const Rows out = {work_.At<float>(work_.layout.gated), experts.width};
  const int width = ChooseTileWidth(work_, int64_t{bundle_count_} * experts.width);
  const int across = DivideUp(experts.width, width);
  work_.pool->Run(bundle_count_ * across, [&](int task, int thread) {
    const Bundle& bundle = bundles[task / across];
    const HostExpert expert = Locate(experts, bundle.expert, routing.input.width);
    if (expert.gate.rows == 0) return;
    OutputTile tile;
    tile.rows = bundle.count;
    for (int i = 0; i < tile.rows; ++i) tile.input_rows[i] = sorted[bundle.first + i].row;
    tile.first_output = task % across * width;
    tile.outputs = std::min(width, experts.width - tile.first_output);
    GateUpTile(work_, thread, expert.gate, expert.up,
               {experts.activation, experts.gate, experts.up, bundle.expert}, input, tile, out,
               bundle.first);
  });
  return {out.data, out.width};
}

// A task owns some columns of every row, and adds the experts to them in the order of their ids.
void CpuOps::MoeDown(const Batch& batch, const Routing& routing, const Operand& input,
                     const Experts& experts, const Sum& sum) {
  const auto* sorted = work_.At<Pair>(work_.layout.sorted_choices);
  const std::span bundles(work_.At<const Bundle>(work_.layout.bundles), bundle_count_);
  const int pairs = bundles.empty() ? 0 : bundles.back().first + bundles.back().count;
  const Activations gated = Prepare(work_, pairs, RowsOf(input), !IsFloat(experts.down.type));
  const int hidden = routing.input.width;
  const int width = ChooseTileWidth(work_, hidden);
  work_.pool->Run(DivideUp(hidden, width), [&](int task, int thread) {
    OutputTile tile;
    tile.first_output = task * width;
    tile.outputs = std::min(width, hidden - tile.first_output);
    for (int row = 0; row < batch.rows && !sum.keep; ++row) {
      std::fill_n(RowOf(sum.rows, row) + tile.first_output, tile.outputs, 0.0F);
    }
    for (const Bundle& bundle : bundles) {
      const HostMatrix down = Locate(experts, bundle.expert, hidden).down;
      if (down.rows == 0) continue;
      tile.rows = bundle.count;
      for (int i = 0; i < tile.rows; ++i) tile.input_rows[i] = bundle.first + i;
      alignas(64) Results results;
      GemmTile(work_, thread, down, gated, tile, results);
      ScaleAndBias(experts.down, bundle.expert, tile, results);
      for (int i = 0; i < tile.rows; ++i) {
        const Pair& pair = sorted[bundle.first + i];
        const float factor = sum.scale * pair.weight;
        float* out = RowOf(sum.rows, pair.row) + tile.first_output;
        for (int j = 0; j < tile.outputs; ++j) out[j] += factor * results[i][j];
      }
    }
  });
}

}  // namespace yoke::cpu
