// Keeps a faulty step from reaching the kernels, which check no bounds.
#pragma once

#include <vector>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"

namespace yoke {

bool OnlyDecodes(const internal::Step& step);

// The path that a step of `rows` rows really takes.
v1::PromptPath PathOf(const internal::Step& step, int rows);

// Follows what each slot will hold once the accepted steps have run.
class StepChecker {
 public:
  // `page_buffers` counts the transfer buffers for pages, and is 0 if there are none at all.
  StepChecker(const v1::Plan& plan, const ModelSpec& model, int page_buffers = 0);

  // Fails with InvalidArgument, and remembers nothing of the step, unless it can run.
  absl::Status Accept(const internal::Step& step);

  // The alternatives that the sequence in `slot` wants with each token.
  int top_logprobs(int slot) const { return slots_[slot].top_logprobs; }

 private:
  struct Slot {
    int tokens = 0;
    int pages = 0;
    int top_logprobs = 0;
    bool has_rows = false;
  };

  absl::Status Apply(const internal::Step& step);
  absl::Status CheckStores(const internal::Step& step) const;
  absl::Status Apply(const internal::Admission& admission);
  absl::Status Apply(const internal::PageGrant& grant);
  absl::Status Apply(const internal::Chunk& chunk);
  absl::Status CheckDraft(const internal::DraftRequest& draft);
  int MasksOf(const internal::Chunk& chunk) const;
  absl::StatusOr<int> CheckImage(const internal::Image& image) const;  // Returns its end.
  absl::Status CheckImages(const internal::Admission& admission) const;
  absl::Status CheckImages(const internal::Chunk& chunk) const;

  int vocabulary_;
  int image_tokens_;
  int token_pixel_bytes_;
  int context_;
  int step_rows_;
  int own_rows_;
  int cpu_rows_;
  v1::PromptPath last_path_;
  int kv_pages_;
  int swap_pages_;
  int swap_states_;
  int page_buffers_;
  int spare_slots_;
  int most_drafted_;
  std::vector<Slot> slots_;
  std::vector<Slot> next_;  // As the step under test would leave them.
};

}  // namespace yoke
