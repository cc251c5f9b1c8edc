// The ops on a GPU: chooses the kernels for each, by the number of rows.
#pragma once

#include <optional>

#include "common/program/cuda_scratch.h"
#include "kernels/backend.h"
#include "kernels/cuda/gemm/gemm.h"
#include "kernels/cuda/gemm/gemv.h"

namespace yoke::cuda {

class CudaOps : public Backend {
 public:
  absl::Status Reserve(const OpLimits& limits) override;
  void UseScratch(std::byte* memory, const OpLimits& limits) override;
  void UseStream(int stream) override { launcher_.Use(stream); }
  void SignalOtherStream() override { launcher_.SignalOther(); }

  void Embed(const Batch& batch, const TokenTable& tokens, const Matrix& table, int first_token,
             float scale, Rows out) override;
  void NormGemm(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out) override;
  void Gemm(int rows, const Operand& input, const Matrix& matrix, const Sum& sum) override;
  void BatchedGemm(int rows, const Operand& first, std::span<const Matrix> matrices,
                   Rows out) override;
  Operand FusedAttention(const Batch& batch, Rows qkv, const Attention& attention,
                         const KvLayer& kv) override;
  void Apply(const Batch& batch, const RowOp& op) override;
  Operand NewOperand(int width) override;
  void GatedDeltaRule(const Batch& batch, const DeltaRule& rule) override;
  TopKIndices IndexerTopK(const Batch& batch, const IndexerProblem& indexer) override;
  void SparseAttention(const Batch& batch, const SparseAttentionProblem& attention) override;
  Operand AttendPatches(const PatchHeads& heads, int first, int rows) override;
  Operand GateUpGemm(int rows, const Normed& input, const Matrix& gate, const Matrix& up,
                     const SwiGluForm& activation) override;
  Routing Route(const Batch& batch, const Normed& input, const Router& router) override;
  Operand MoeGateUp(const Batch& batch, const Routing& routing, const Experts& experts) override;
  void MoeDown(const Batch& batch, const Routing& routing, const Operand& input,
               const Experts& experts, const Sum& sum) override;
  void FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) override;
  void RequestExperts(const Batch& batch, const Normed& input, const Routing& routing,
                      const Experts& experts, const MissRequest& request) override;
  void RequestLookup(const Batch& batch, const TokenTable& tokens,
                     const LookupRequest& request) override;
  void AddHostRows(int rows, const HostLink& link, const Sum& sum) override;
  void GatherRows(int rows, const int32_t* indices, Rows input, Rows out) override;
  void Sample(int rows, const RowPlace* places, Rows logits, const TokenTable& tokens,
              const Sampling* sampling, SampledToken* out) override;
  void AppendTokens(int rows, const RowPlace* places, const SampledToken* sampled,
                    const TokenTable& tokens) override;
  void ExpectWeights(std::span<const std::byte> weights) override {
    launcher_.ExpectWeights(weights);
  }
  std::optional<Routing> RouteWithShared(const Batch& batch, const Normed& input,
                                         const Router& router, const Experts& shape,
                                         const SharedFfn& ffn) override;
  bool FuseBiases(int rows, const Normed& input, std::span<const Matrix> matrices, Rows out,
                  const float* biases) override;
  bool FuseBiases(int rows, const Operand& input, const Matrix& matrix, const Sum& sum,
                  const float* biases) override;
  bool FuseGatedStreams(int rows, const GatedStreams& problem) override;
  bool FuseDeltaNet(const Batch& batch, const rowwise::PrepareDelta& prepare,
                    const rowwise::FinishHeads& finish) override;

  Launcher& launcher() { return launcher_; }

 protected:
  CudaOps(cudaStream_t stream, const DeviceTraits& traits) : launcher_(stream, traits) {}

  Launcher launcher_;

 private:
  template <typename T = void>
  T* Scratch(int64_t offset) const {
    return reinterpret_cast<T*>(scratch_ + offset);
  }

  Routing BeginRouting(const Normed& input, const Router& router);
  void ScoreExperts(const Batch& batch, const Router& router, Rows logits);
  bool UsesGemv(const Batch& batch, const Routing& routing, const Experts& experts) const;
  RouterLogits LogitsOf(const Routing& routing) const;
  PairsByExpert PairsOf(const Batch& batch, const Routing& routing) const;
  GemmProblem GroupedGemm(const Batch& batch, const Routing& routing, const Experts& experts,
                          const ExpertPart& part, const Operand& input, int width) const;
  GemmProblem DenseGemm(int rows, const void* input, const Matrix& matrix = {}) const;

  OpLimits reserved_limits_;
  Buffer reserved_;
  CudaScratchLayout layout_;
  std::byte* scratch_ = nullptr;
  // The input of the last Route, until that is written out normalised.
  std::optional<Normed> unnormalised_;
  bool is_grouped_ = false;  // Whether the last Route's pairs are sorted by expert.
  SharedProducts shared_;    // That the next MoeDown finishes.
};

// For the kernels of collectives. `backend` must be a CUDA back end.
inline Launcher& LauncherOf(Backend& backend) { return dynamic_cast<CudaOps&>(backend).launcher(); }

}  // namespace yoke::cuda
