// Routing, and the products of experts. Rows are sorted by expert, so that the rows of a prompt
// share each expert's unpacked weights.
#include <array>
#include <cmath>
#include <functional>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/cpu/patch.h"
#include "kernels/sampling_math.h"

namespace yoke::cpu {
namespace {

struct Choice {
  int32_t row;
  int32_t expert;  // -1 in a padding row.
  float weight;
};

// Consecutive sorted choices of one expert, few enough for a patch.
struct Bundle {
  int32_t expert;
  int32_t first;
  int32_t count;
};

static_assert(sizeof(Choice) <= kEntryBytes && sizeof(Bundle) <= kEntryBytes);

void ChooseExperts(std::span<const float> logits, int row, std::span<Choice> choices) {
  std::array<uint64_t, kMaxExperts> keys;
  for (int i = 0; i < std::ssize(logits); ++i) keys[i] = RankKey(logits[i], i);
  std::partial_sort(keys.begin(), keys.begin() + choices.size(), keys.begin() + logits.size(),
                    std::greater<>());
  float total = 0;
  for (size_t i = 0; i < choices.size(); ++i) {
    choices[i] = {row, KeyIndex(keys[i]), std::exp(KeyValue(keys[i]) - KeyValue(keys[0]))};
    total += choices[i].weight;
  }
  for (Choice& choice : choices) choice.weight /= total;
}

// Sorts by counting, and returns the number of bundles.
int SortByExpert(std::span<const Choice> choices, int experts, Choice* sorted, Bundle* bundles) {
  std::array<int, kMaxExperts> next = {};
  for (const Choice& choice : choices) {
    if (choice.expert >= 0) ++next[choice.expert];
  }
  int bundle_count = 0;
  for (int expert = 0, first = 0; expert < experts; ++expert) {
    const int end = first + next[expert];
    next[expert] = first;
    for (; first < end; first += bundles[bundle_count++].count) {
      bundles[bundle_count] = {expert, first, std::min(kMaxProductRows, end - first)};
    }
  }
  for (const Choice& choice : choices) {
    if (choice.expert >= 0) sorted[next[choice.expert]++] = choice;
  }
  return bundle_count;
}

Matrix PartOf(const std::byte* slot, const ExpertPart& part, int rows, int columns) {
  return {slot + part.offset_bytes, part.type, rows, columns};
}

}  // namespace

Routing CpuOps::Route(const Batch& batch, const Normed& input, const Router& router) {
  const int experts = router.logits.rows;
  const int per_row = router.experts_per_row;
  YOKE_CHECK(experts <= std::min(work_.limits.experts, kMaxExperts));
  YOKE_CHECK(per_row <= std::min(work_.limits.experts_per_row, experts));
  const ScratchLayout& layout = work_.layout;
  const Activations normed = Prepare(work_, batch.rows, input, work_.At<float>(layout.routed),
                                     !IsFloat(router.logits.type));
  const Rows logits = {work_.At<float>(layout.router_logits), experts};
  MultiplyAll(work_, batch.rows, normed, {&router.logits, 1}, logits);

  const std::span choices(work_.At<Choice>(layout.choices), size_t{1} * batch.rows * per_row);
  work_.ForEachRow(batch.rows, [&](int row) {
    const std::span<Choice> own = choices.subspan(size_t{1} * row * per_row, per_row);
    if (batch.places[row].slot < 0) {
      std::fill(own.begin(), own.end(), Choice{row, -1, 0});
    } else {
      ChooseExperts({RowOf(logits, row), static_cast<size_t>(experts)}, row, own);
    }
  });
  bundle_count_ = SortByExpert(choices, experts, work_.At<Choice>(layout.sorted_choices),
                               work_.At<Bundle>(layout.bundles));
  return {{normed.floats.data, normed.floats.width}, experts, per_row};
}

// The operand has a row for each sorted choice.
Operand CpuOps::ExpertsUp(const Batch& batch, const Routing& routing, const Experts& experts) {
  YOKE_CHECK(experts.width <= work_.limits.expert_width);
  const Activations input = Prepare(work_, batch.rows, RowsOf(routing.input),
                                    !IsFloat(experts.gate.type) || !IsFloat(experts.up.type));
  const auto* sorted = work_.At<Choice>(work_.layout.sorted_choices);
  const auto* bundles = work_.At<Bundle>(work_.layout.bundles);
  const Rows out = {work_.At<float>(work_.layout.gated), experts.width};
  const int width = PatchOutputs(work_, int64_t{bundle_count_} * experts.width);
  const int across = DivideUp(experts.width, width);
  work_.pool->Run(bundle_count_ * across, [&](int task, int thread) {
    const Bundle& bundle = bundles[task / across];
    const std::byte* slot = experts.slots[bundle.expert];
    if (slot == nullptr) return;
    Patch patch;
    patch.rows = bundle.count;
    for (int i = 0; i < patch.rows; ++i) patch.input_rows[i] = sorted[bundle.first + i].row;
    patch.first_output = task % across * width;
    patch.outputs = std::min(width, experts.width - patch.first_output);
    GatePatch(work_, thread, PartOf(slot, experts.gate, experts.width, routing.input.width),
              PartOf(slot, experts.up, experts.width, routing.input.width), input, patch, out,
              bundle.first);
  });
  return {out.data, out.width};
}

// A task owns some columns of every row, and adds the experts to them in the order of their ids.
void CpuOps::ExpertsDown(const Batch& batch, const Routing& routing, const Operand& input,
                         const Experts& experts, const Sum& sum) {
  const auto* sorted = work_.At<Choice>(work_.layout.sorted_choices);
  const std::span bundles(work_.At<const Bundle>(work_.layout.bundles), bundle_count_);
  const int choices = bundles.empty() ? 0 : bundles.back().first + bundles.back().count;
  const Activations gated = Prepare(work_, choices, RowsOf(input), !IsFloat(experts.down.type));
  const int hidden = routing.input.width;
  const int width = PatchOutputs(work_, hidden);
  work_.pool->Run(DivideUp(hidden, width), [&](int task, int thread) {
    Patch patch;
    patch.first_output = task * width;
    patch.outputs = std::min(width, hidden - patch.first_output);
    for (int row = 0; row < batch.rows && !sum.keep; ++row) {
      std::fill_n(RowOf(sum.rows, row) + patch.first_output, patch.outputs, 0.0F);
    }
    for (const Bundle& bundle : bundles) {
      const std::byte* slot = experts.slots[bundle.expert];
      if (slot == nullptr) continue;
      patch.rows = bundle.count;
      for (int i = 0; i < patch.rows; ++i) patch.input_rows[i] = bundle.first + i;
      alignas(64) Results results;
      MultiplyPatch(work_, thread, PartOf(slot, experts.down, hidden, experts.width), gated, patch,
                    results);
      for (int i = 0; i < patch.rows; ++i) {
        const Choice& choice = sorted[bundle.first + i];
        const float factor = sum.scale * choice.weight;
        float* out = RowOf(sum.rows, choice.row) + patch.first_output;
        for (int j = 0; j < patch.outputs; ++j) out[j] += factor * results[i][j];
      }
    }
  });
}

}  // namespace yoke::cpu
