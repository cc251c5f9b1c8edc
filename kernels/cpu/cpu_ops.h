// The ops on the CPU. Each family is implemented in a file of its own.
#pragma once

#include <algorithm>
#include <memory>
#include <span>

#include "common/base/arithmetic.h"
#include "common/program/cpu_scratch.h"
#include "kernels/cpu/cpu_backend.h"
#include "kernels/cpu/kernels.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/history.h"

namespace yoke::cpu {

// What every op works with.
struct Workspace {
  std::shared_ptr<ThreadPool> pool;
  Kernels kernels;
  OpLimits limits;
  ScratchLayout layout;
  std::byte* scratch = nullptr;

  template <class T>
  T* At(int64_t offset) const {
    return reinterpret_cast<T*>(scratch + offset);
  }

  // Calls work(row) for each row. A few rows are one task, since waking threads would cost more.
  template <class Work>
  void ForEachRow(int rows, const Work& work) const {
    constexpr int kTaskRows = 8;
    pool->Run(DivideUp(rows, kTaskRows), [&](int task, int /*thread*/) {
      const int end = std::min(rows, (task + 1) * kTaskRows);
      for (int row = task * kTaskRows; row < end; ++row) work(row);
    });
  }
};

// An Operand of this back end is rows of floats.
inline Rows RowsOf(const Operand& operand) {
  return {static_cast<float*>(operand.data), operand.width};
}

class CpuOps : public HostBackend {
 public:
  // tokens.cc
  void Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table, int first_token,
             float scale, Rows out) override;
  void GatherRows(int rows, const int32_t* indices, Rows input, Rows out) override;
  void AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                    const TokenTable& tokens) override;

  // dense.cc
  void NormGemm(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) override;
  void Gemm(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) override;
  void BatchedGemm(int rows, const Operand& first, std::span<const Matrix> matrices,
                   Rows out) override;
  Operand GateUpGemm(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                     const SwiGluForm& activation) override;

  // attention.cc
  Operand FusedAttention(const Batch& batch, Rows qkv, const Attention& attention,
                         const KvLayer& kv) override;

  // rowwise.cc
  void Apply(const Batch& batch, const RowOp& op) override;
  Operand NewOperand(int width) override;
  void GatedDeltaRule(const Batch& batch, const DeltaRule& rule) override;

  // sparse_attention.cc
  TopKIndices IndexerTopK(const Batch& batch, const IndexerProblem& indexer) override;
  void SparseAttention(const Batch& batch, const SparseAttentionProblem& attention) override;

  // vision_attention.cc
  Operand AttendPatches(const PatchHeads& heads, int first, int rows) override;

  // experts.cc
  Routing Route(const Batch& batch, const Normed& input, const Router& router) override;
  Routing RouteAs(std::span<const Choice> choices, Rows normed, int experts,
                  int experts_per_row) override;
  Operand MoeGateUp(const Batch& batch, const Routing& routing, const Experts& experts) override;
  void MoeDown(const Batch& batch, const Routing& routing, const Operand& input,
               const Experts& experts, const Sum& sum) override;

  // miss_request.cc
  void FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) override;
  void RequestExperts(const Batch& batch, const Normed& input, const Routing& routing,
                      const Experts& experts, const MissRequest& request) override;
  void RequestLookup(const Batch& batch, const TokenTable& tokens,
                     const LookupRequest& request) override;
  void AddHostRows(int rows, const HostLink& link, const Sum& sum) override;

  // sampling.cc
  void Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
              const Sampling* sampling, SampledToken* out) override;

 protected:
  Workspace work_;
  int bundle_count_ = 0;  // Left by the last Route.
};

}  // namespace yoke::cpu
