// The ops on a GPU: chooses the kernels for each, by the number of rows.
#pragma once

#include <optional>

#include "common/program/cuda_scratch.h"
#include "kernels/backend.h"
#include "kernels/cuda/gemm/matmul.h"
#include "kernels/cuda/gemm/matvec.h"

namespace yoke::cuda {

class CudaOps : public Backend {
 public:
  absl::Status Reserve(const OpLimits& limits) override;
  void WorkIn(std::byte* memory, const OpLimits& limits) override;
  void UseQueue(int queue) override;
  void HoldOtherQueue() override { queue_.HoldOther(); }

  void Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table, int first_token,
             float scale, Rows out) override;
  void Project(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) override;
  void ProjectInto(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) override;
  void ProjectEach(int rows, const Operand& first, std::span<const Matrix> matrices,
                   Rows out) override;
  Operand Attend(const Batch& batch, Rows qkv, const Attention& attention,
                 const KvLayer& kv) override;
  void Apply(const Batch& batch, const RowOp& op) override;
  Operand NewOperand(int width) override;
  void Recur(const Batch& batch, const DeltaRule& rule) override;
  Selection Select(const Batch& batch, const IndexSearch& search) override;
  void AttendEntries(const Batch& batch, const EntryAttention& attention) override;
  Operand AttendPatches(const PatchHeads& heads, int first, int rows) override;
  Operand GatedUp(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                  float limit) override;
  Routing Route(const Batch& batch, const Normed& input, const Router& router) override;
  Operand ExpertsUp(const Batch& batch, const Routing& routing, const Experts& experts) override;
  void ExpertsDown(const Batch& batch, const Routing& routing, const Operand& input,
                   const Experts& experts, const Sum& sum) override;
  void FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) override;
  void AskForExperts(const Batch& batch, const Normed& input, const Routing& routing,
                     const Experts& experts, const Mail& mail) override;
  void AddHostExperts(int rows, const Mail& mail, float scale, Rows sum) override;
  void PickRows(int rows, const int32_t* indices, Rows input, Rows out) override;
  void Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
              const Sampling* sampling, SampledToken* out) override;
  void AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                    const TokenTable& tokens) override;

 protected:
  CudaOps(cudaStream_t stream, const DeviceTraits& traits) : queue_(stream, traits) {}

  Queue queue_;

 private:
  template <typename T = void>
  T* Scratch(int64_t offset) const {
    return reinterpret_cast<T*>(scratch_ + offset);
  }

  bool UsesMatVec(const Batch& batch, const Routing& routing, const Experts& experts) const;
  RouterLogits LogitsOf(const Routing& routing) const;
  PairsByExpert PairsOf(const Batch& batch, const Routing& routing) const;
  MatMulProblem GroupedProduct(const Batch& batch, const Routing& routing, const Experts& experts,
                               const ExpertPart& part, const Operand& input, int width) const;
  void GatedProduct(MatMulProblem gate, MatMulProblem up, const SwiGluForm& activation);

  OpLimits reserved_limits_;
  Buffer reserved_;
  CudaScratchLayout layout_{{}};
  std::byte* scratch_ = nullptr;
  // The input of the last Route, until that is written out normalised.
  std::optional<Normed> unnormalised_;
  bool is_grouped_ = false;  // Whether the last Route's pairs are sorted by expert.
};

}  // namespace yoke::cuda
