// Runs the ops of kernels/rowwise, with one thread for a team.
#include <numeric>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/rowwise/row_op.h"

namespace yoke::cpu {
namespace {

struct OneThread {
  template <class Visit>
  static void Each(int count, Visit visit) {
    for (int i = 0; i < count; ++i) visit(i);
  }

  template <class Read, class Write>
  static void Map(int count, Read read, Write write) {
    for (int i = 0; i < count; ++i) write(i, read(i));
  }

  // Sums side by side, which the compiler can make vectors of.
  template <class Term>
  static float Sum(int count, Term term) {
    constexpr int kSums = 16;
    float sums[kSums] = {};
    int first = 0;
    for (; first + kSums <= count; first += kSums) {
      for (int i = 0; i < kSums; ++i) sums[i] += term(first + i);
    }
    for (; first < count; ++first) sums[0] += term(first);
    return std::accumulate(sums, sums + kSums, 0.0F);
  }

  template <class Term>
  static uint64_t Max(int count, Term term) {
    uint64_t largest = 0;
    for (int i = 0; i < count; ++i) largest = std::max<uint64_t>(largest, term(i));
    return largest;
  }

  template <class Visit>
  static void Once(Visit visit) {
    visit();
  }

  static void Sync() {}
  static void Store(const Operand& operand, int64_t index, float value) {
    static_cast<float*>(operand.data)[index] = value;
  }
  static float Load(const Operand& operand, int64_t index) {
    return static_cast<const float*>(operand.data)[index];
  }
};

}  // namespace

void CpuOps::Apply(const Batch& batch, const RowOp& op) {
  std::visit(
      [&](const auto& each) {
        const int parts = each.parts();
        work_.ForEachRow(batch.rows * parts, [&](int task) {
          each(OneThread(), {task / parts, batch.rows, batch.places}, task % parts);
        });
      },
      op.op);
}

Operand CpuOps::NewOperand(int width) {
  YOKE_CHECK(width <= work_.limits.operand_width);
  return {work_.At<float>(work_.layout.attended), width};
}

// A task takes some values of one head through all rows, so their state stays in the cache.
void CpuOps::GatedDeltaRule(const Batch& batch, const DeltaRule& rule) {
  constexpr int kTaskValues = 32;
  const rowwise::StepDelta step = {rule};
  work_.pool->Run(step.parts() / kTaskValues, [&](int task, int /*thread*/) {
    const int first = task * kTaskValues;
    const auto state_of = [&](int slot) {
      return rule.StateOf(slot, first / rule.head_dim, first % rule.head_dim);
    };
    auto checkpoint = batch.checkpoints.begin();
    for (int row = 0; row < batch.rows; ++row) {
      for (int part = first; part < first + kTaskValues; ++part) {
        step(OneThread(), {row, batch.rows, batch.places}, part);
      }
      const auto copy_to = [&](int slot) {
        std::copy_n(state_of(batch.places[row].slot), kTaskValues * rule.head_dim, state_of(slot));
      };
      for (; checkpoint != batch.checkpoints.end() && checkpoint->row == row; ++checkpoint)
        copy_to(checkpoint->slot);
      if (batch.verify_checkpoints != nullptr && batch.verify_checkpoints[row] >= 0) {
        copy_to(batch.verify_checkpoints[row]);
      }
    }
  });
}

}  // namespace yoke::cpu
