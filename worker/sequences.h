// What a rank keeps of its sequences from step to step.
#pragma once

#include "common/architectures/rank_layout.h"
#include "kernels/backend.h"
#include "worker/parking.h"
#include "worker/staging.h"

namespace yoke {

namespace internal {
class PageCopy;
class Step;
}  // namespace internal

// Each slot's tokens, sampling rule and page table, and the KV pages that all slots share, in the
// back end's memory. A page holds all of the rank's layers, one after another.
class Sequences {
 public:
  static absl::StatusOr<Sequences> Allocate(Backend& backend, const RankLayout& layout,
                                            int kv_pages, Parking parking);

  // Queues the copies, admissions, grants, tokens and masks of a step that StepChecker has
  // accepted.
  void Update(const internal::Step& step, Staging& staging);

  TokenTable tokens() const;
  const Sampling* sampling() const;
  KvLayer kv() const;  // With `base` at the start of the first page.

 private:
  Sequences(Backend& backend, const RankLayout& layout, Buffer tables, Buffer pages,
            Parking parking);

  uint32_t* Mask(int slot) const;
  void CopyPage(const internal::PageCopy& copy);

  Backend& backend_;
  SequencesLayout layout_;
  int64_t page_bytes_;
  Buffer tables_;
  Buffer pages_;
  Parking parking_;
};

}  // namespace yoke
