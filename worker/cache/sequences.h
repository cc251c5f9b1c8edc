// What a rank keeps of its sequences from step to step.
#pragma once

#include <span>
#include <vector>

#include "common/model/rank_layout.h"
#include "kernels/history.h"
#include "kernels/images.h"
#include "worker/cache/block_pool.h"
#include "worker/staging.h"

namespace yoke {

namespace internal {
class Admission;
class Chunk;
class Step;
}  // namespace internal

// Each slot's tokens, sampling parameters, page table and recurrent state, and the paged KV cache
// that all slots share, in the back end's memory. A page holds all of the rank's layers, one after
// another.
class Sequences {
 public:
  // The swap space lies on NUMA node `node`.
  static absl::StatusOr<Sequences> Allocate(Backend& backend, HostPools& pools,
                                            const RankLayout& layout, const v1::Plan& plan,
                                            int node);

  // The memory of all states and pages, and the expert cache that uses those which are free.
  std::span<std::byte> shareable() const { return {stored_.get(), stored_bytes_}; }
  void ShareWith(ExpertOffload* offload);
  // Lets steps import from and export to the transfer buffers at `memory`.
  void Connect(std::byte* memory, const PortableLayout& layout, int rank);

  // Queues all that a step which StepChecker has accepted does before its rows run.
  void Update(const internal::Step& step, Staging& staging);

  // Call it once a step with so many `prefill_rows` is queued. Page-locks swap space while the
  // device is busy, since a later step would otherwise have to wait for that.
  void PrepareSwap(int prefill_rows);

  // Replaces a slot's tokens from `first` on.
  void SetTokens(RowPlace first, std::span<const int32_t> given, Staging& staging);

  // If the rank has recurrent state, turns the decode rows that follow a stop token into padding.
  void Halt(int rows, RowPlace* places) const;

  // Waits for the stream if the device has drawn any of them. Valid until the next call for that
  // slot with a later position.
  std::span<const int32_t> TokensUpTo(RowPlace place);

  TokenTable tokens() const;
  const Sampling* sampling() const;
  ImageSpans images() const;
  KvLayer kv() const;  // With `base` at the start of the first page.
  SlotState state() const { return {states_.data(), states_.block_bytes()}; }

 private:
  Sequences(Backend& backend, const RankLayout& layout, const v1::Plan& plan, Buffer tables,
            Buffer stored, SwapSpace swapped_states, SwapSpace swapped_pages);

  void UploadSampling(const internal::Admission& admission, Staging& staging);
  void UploadMasks(const internal::Chunk& chunk, Staging& staging);
  void SetMasks(int slot, const RowMasks& masks, Staging& staging);
  void Admit(const internal::Admission& admission, Staging& staging);
  void Prepare(const internal::Chunk& chunk, Staging& staging);

  Backend& backend_;
  SequencesLayout layout_;
  KvType kv_type_;
  Buffer tables_;
  Buffer stored_;
  size_t stored_bytes_;
  BlockPool states_, pages_;
  int verify_masks_ = 0;  // That the present step has uploaded so far.
  // By slot: the host's copy of the first tokens, if it needs them for n-gram embeddings.
  std::vector<std::vector<int32_t>> known_;
};

}  // namespace yoke
