#include "worker/step_checker.h"

#include <algorithm>
#include <limits>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "common/files/errors.h"
#include "common/model/cache_layout.h"
#include "common/model/flow.h"

namespace yoke {
namespace {

// NaNs fail too.
template <typename T>
absl::Status CheckWithin(const char* what, T value, std::type_identity_t<T> least,
                         std::type_identity_t<T> most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return Invalid("%s is %.9g, outside %.9g to %.9g", what, value, least, most);
}

absl::Status CheckSampling(const internal::SamplingParams& rule, int vocabulary) {
  constexpr float kHuge = std::numeric_limits<float>::max();
  constexpr float kTiny = std::numeric_limits<float>::denorm_min();
  RETURN_IF_ERROR(CheckWithin("repetition_penalty", rule.repetition_penalty(), kTiny, kHuge));
  RETURN_IF_ERROR(CheckWithin("presence_penalty", rule.presence_penalty(), -kHuge, kHuge));
  RETURN_IF_ERROR(CheckWithin("frequency_penalty", rule.frequency_penalty(), -kHuge, kHuge));
  RETURN_IF_ERROR(CheckWithin("temperature", rule.temperature(), 0, kHuge));
  RETURN_IF_ERROR(CheckWithin("top_k", rule.top_k(), 0, std::numeric_limits<int>::max()));
  RETURN_IF_ERROR(CheckWithin("top_p", rule.top_p(), 0, 1));
  RETURN_IF_ERROR(CheckWithin("min_p", rule.min_p(), 0, 1));
  RETURN_IF_ERROR(
      CheckWithin("the number of biases", rule.logit_biases_size(), 0, kMaxLogitBiases));
  for (int least = 0; const internal::LogitBias& entry : rule.logit_biases()) {
    RETURN_IF_ERROR(CheckWithin("a biased token", entry.token(), least, vocabulary - 1));
    RETURN_IF_ERROR(CheckWithin("a bias", entry.bias(), -kHuge, kHuge));
    least = entry.token() + 1;
  }
  return CheckWithin("top_logprobs", rule.top_logprobs(), 0, kMaxTopLogprobs);
}

absl::Status CheckTokens(const google::protobuf::RepeatedField<int32_t>& tokens, int vocabulary) {
  for (const int token : tokens) RETURN_IF_ERROR(CheckWithin("a token", token, 0, vocabulary - 1));
  return absl::OkStatus();
}

// Of pages, or of states.
template <typename Copies, typename Numbers>
absl::Status CheckStore(const Copies& copies, const Numbers& freed, int count, int swap_blocks,
                        int buffers) {
  using internal::PageCopy;
  for (const PageCopy& copy : copies) {
    int sources = count;
    int targets = count;
    const PageCopy::Kind kind = copy.kind();
    if (kind == PageCopy::SWAP_IN || kind == PageCopy::EXPORT_SWAPPED) sources = swap_blocks;
    if (kind == PageCopy::IMPORT) sources = buffers;
    if (kind == PageCopy::SWAP_OUT) targets = swap_blocks;
    if (kind == PageCopy::EXPORT || kind == PageCopy::EXPORT_SWAPPED) targets = buffers;
    RETURN_IF_ERROR(CheckWithin("a copy's source", copy.from(), 0, sources - 1));
    RETURN_IF_ERROR(CheckWithin("a copy's target", copy.to(), 0, targets - 1));
  }
  for (const int number : freed)
    RETURN_IF_ERROR(CheckWithin("what is freed", number, 0, count - 1));
  return absl::OkStatus();
}

}  // namespace

bool OnlyDecodes(const internal::Step& step) {
  return std::ranges::all_of(step.chunks(), [](const internal::Chunk& chunk) {
    return chunk.rows() == 1 && chunk.outputs() == 1 && chunk.images().empty();
  });
}

v1::PromptPath PathOf(const internal::Step& step, int rows) {
  const bool streams = step.path() > v1::PROMPT_PATH_CPU && rows > kMostRowsWithoutWaves;
  return streams && !OnlyDecodes(step) ? step.path() : v1::PROMPT_PATH_CPU;
}

StepChecker::StepChecker(const v1::Plan& plan, const ModelSpec& model, int page_buffers)
    : vocabulary_(model.vocabulary),
      image_tokens_(std::min(plan.image_tokens(), plan.context())),
      token_pixel_bytes_(model.vision ? model.vision->shape.token_bytes() : 0),
      context_(plan.context()),
      step_rows_(plan.step_rows()),
      own_rows_(plan.own_rows() > 0 ? plan.own_rows() : step_rows_),
      cpu_rows_(plan.exact() && plan.own_rows() > 0 ? std::min(MostExactRows(plan), own_rows_)
                                                    : own_rows_),
      last_path_(SharedFlowOf(plan) ? v1::PROMPT_PATH_SHARED : v1::PROMPT_PATH_BORROWED),
      kv_pages_(plan.kv_pages()),
      swap_pages_(plan.parked_pages()),
      swap_states_(plan.parked_states()),
      page_buffers_(page_buffers),
      spare_slots_(SpareSlots(plan)),
      most_drafted_(plan.draft_head().empty() ? 0 : step_rows_),
      slots_(plan.parallel()) {}

absl::Status StepChecker::Accept(const internal::Step& step) {
  next_ = slots_;
  const absl::Status status = Apply(step);
  if (!status.ok()) return Invalid("step %d is invalid: %s", step.number(), status.message());
  slots_.swap(next_);
  for (Slot& slot : slots_) slot.has_rows = false;
  return absl::OkStatus();
}

absl::Status StepChecker::Apply(const internal::Step& step) {
  const auto apply_each = [&](const auto& parts) {
    for (const auto& part : parts) {
      RETURN_IF_ERROR(CheckWithin("a slot", part.slot(), 0, static_cast<int>(next_.size()) - 1));
      RETURN_IF_ERROR(Apply(part));
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(CheckStores(step));
  RETURN_IF_ERROR(apply_each(step.admissions()));
  RETURN_IF_ERROR(apply_each(step.grants()));
  RETURN_IF_ERROR(apply_each(step.chunks()));
  if (step.has_draft()) {
    if (!step.chunks().empty()) return Invalid("it has both chunks and drafting");
    RETURN_IF_ERROR(CheckDraft(step.draft()));
  }
  int64_t rows = 0;
  int verify_masks = 0;
  for (const internal::Chunk& chunk : step.chunks()) {
    rows += chunk.rows();
    verify_masks += MasksOf(chunk) > 1 ? MasksOf(chunk) : 0;
    if (chunk.outputs() == 0 || step.withholds_tokens()) continue;
    int& tokens = next_[chunk.slot()].tokens;
    tokens = std::max(tokens, chunk.position() + chunk.rows() + 1);
  }
  RETURN_IF_ERROR(CheckWithin("the number of rows", rows, 0, step_rows_));
  RETURN_IF_ERROR(CheckWithin("the verify batches' masks", verify_masks, 0, kMaxVerifyStepRows));
  RETURN_IF_ERROR(CheckWithin<int>("the prompt path", step.path(), 0, last_path_));
  const v1::PromptPath path = PathOf(step, static_cast<int>(rows));
  if (path > v1::PROMPT_PATH_OWN) return absl::OkStatus();
  return CheckWithin("the number of rows on that path", rows, 0,
                     path == v1::PROMPT_PATH_OWN ? own_rows_ : cpu_rows_);
}

absl::Status StepChecker::CheckStores(const internal::Step& step) const {
  const auto slots = static_cast<int>(slots_.size());
  RETURN_IF_ERROR(
      CheckStore(step.page_copies(), step.freed_pages(), kv_pages_, swap_pages_, page_buffers_));
  RETURN_IF_ERROR(CheckStore(step.state_copies(), step.freed_slots(), slots + spare_slots_,
                             swap_states_, std::min(page_buffers_, 1)));
  int checkpoints = 0;
  for (const internal::Chunk& chunk : step.chunks()) {
    for (int before = 0; const internal::Checkpoint& checkpoint : chunk.checkpoints()) {
      RETURN_IF_ERROR(
          CheckWithin("a checkpoint's rows", checkpoint.rows(), before + 1, chunk.rows() - 1));
      RETURN_IF_ERROR(
          CheckWithin("a checkpoint's slot", checkpoint.slot(), slots, slots + spare_slots_ - 1));
      before = checkpoint.rows();
      ++checkpoints;
    }
  }
  return CheckWithin("the number of checkpoints", checkpoints, 0, spare_slots_);
}

absl::Status StepChecker::Apply(const internal::Admission& admission) {
  const int tokens = admission.tokens_size();
  RETURN_IF_ERROR(CheckWithin("the number of admitted tokens", tokens, 1, context_));
  RETURN_IF_ERROR(CheckWithin("prompt_length", admission.prompt_length(), 1, tokens));
  RETURN_IF_ERROR(CheckTokens(admission.tokens(), vocabulary_));
  RETURN_IF_ERROR(CheckWithin("the number of halting tokens", admission.halting_tokens_size(), 0,
                              kMaxHaltingTokens));
  RETURN_IF_ERROR(CheckSampling(admission.sampling(), vocabulary_));
  RETURN_IF_ERROR(CheckImages(admission));
  next_[admission.slot()] = {.tokens = tokens, .top_logprobs = admission.sampling().top_logprobs()};
  return absl::OkStatus();
}

absl::Status StepChecker::Apply(const internal::PageGrant& grant) {
  Slot& slot = next_[grant.slot()];
  RETURN_IF_ERROR(CheckWithin("a grant's first page index", grant.first(), 0, slot.pages));
  RETURN_IF_ERROR(CheckWithin("the number of granted pages", grant.pages_size(), 0,
                              DivideUp(context_, kPageTokens) - grant.first()));
  for (const int page : grant.pages())
    RETURN_IF_ERROR(CheckWithin("a page", page, 0, kv_pages_ - 1));
  slot.pages = std::max(slot.pages, grant.first() + grant.pages_size());
  return absl::OkStatus();
}

int StepChecker::MasksOf(const internal::Chunk& chunk) const {
  return DivideUp(chunk.token_masks_size(), DivideUp(vocabulary_, 32));
}

absl::Status StepChecker::Apply(const internal::Chunk& chunk) {
  Slot& slot = next_[chunk.slot()];
  if (std::exchange(slot.has_rows, true)) return Invalid("slot %d has two chunks", chunk.slot());
  RETURN_IF_ERROR(CheckWithin("a chunk's position", chunk.position(), 0, context_ - 1));
  RETURN_IF_ERROR(
      CheckWithin("a chunk's number of rows", chunk.rows(), 1, context_ - chunk.position()));
  RETURN_IF_ERROR(CheckWithin("a chunk's number of outputs", chunk.outputs(), 0, chunk.rows()));
  RETURN_IF_ERROR(CheckWithin("a chunk's number of tokens", chunk.tokens_size(), 0, chunk.rows()));
  RETURN_IF_ERROR(CheckTokens(chunk.tokens(), vocabulary_));
  const int words = DivideUp(vocabulary_, 32);
  const int masks = MasksOf(chunk);
  RETURN_IF_ERROR(
      CheckWithin("the number of masks", masks, 0, std::min(chunk.rows(), kMaxVerifyRows)));
  RETURN_IF_ERROR(CheckWithin("the length of the masks", chunk.token_masks_size(), masks * words,
                              masks * words));
  if (chunk.position() <= slot.tokens) {
    slot.tokens = std::max(slot.tokens, chunk.position() + chunk.tokens_size());
  }
  const int end = chunk.position() + chunk.rows();
  if (end > slot.tokens || end > slot.pages * kPageTokens) {
    return Invalid("a chunk ends at position %d, but slot %d has %d tokens and pages for %d", end,
                   chunk.slot(), slot.tokens, slot.pages * kPageTokens);
  }
  return CheckImages(chunk);
}

absl::StatusOr<int> StepChecker::CheckImage(const internal::Image& image) const {
  RETURN_IF_ERROR(CheckWithin("an image's position", image.position(), 0, context_));
  RETURN_IF_ERROR(CheckWithin("an image's height", image.height(), 1, image_tokens_));
  RETURN_IF_ERROR(
      CheckWithin("an image's width", image.width(), 1, image_tokens_ / image.height()));
  RETURN_IF_ERROR(CheckWithin("an image's key", image.key(), std::numeric_limits<int>::min(), -1));
  return image.position() + image.height() * image.width();
}

absl::Status StepChecker::CheckImages(const internal::Admission& admission) const {
  RETURN_IF_ERROR(CheckWithin("the number of images", admission.images_size(), 0, kMaxImages));
  int end = 0;
  for (const internal::Image& image : admission.images()) {
    RETURN_IF_ERROR(CheckWithin("an image's position", image.position(), end, context_));
    ASSIGN_OR_RETURN(end, CheckImage(image));
  }
  return CheckWithin("the last image's end", end, 0, admission.prompt_length());
}

absl::Status StepChecker::CheckImages(const internal::Chunk& chunk) const {
  for (const internal::Image& image : chunk.images()) {
    ASSIGN_OR_RETURN(const int end, CheckImage(image));
    if (end <= chunk.position() || image.position() >= chunk.position() + chunk.rows()) {
      return Invalid("the image at position %d lies outside its chunk", image.position());
    }
    const int bytes = (end - image.position()) * token_pixel_bytes_;
    RETURN_IF_ERROR(CheckWithin("an image's bytes", std::ssize(image.pixels()), bytes, bytes));
  }
  return absl::OkStatus();
}

absl::Status StepChecker::CheckDraft(const internal::DraftRequest& draft) {
  const int count = draft.sequences_size();
  RETURN_IF_ERROR(CheckWithin("the number of drafts", count, 1, kMaxDraftSequences));
  for (const auto& sequence : draft.sequences()) {
    RETURN_IF_ERROR(CheckWithin("a slot", sequence.slot(), 0, static_cast<int>(next_.size()) - 1));
    Slot& slot = next_[sequence.slot()];
    if (std::exchange(slot.has_rows, true))
      return Invalid("slot %d has two drafts", sequence.slot());
    RETURN_IF_ERROR(CheckWithin("a draft's position", sequence.position(), 0, slot.tokens));
    RETURN_IF_ERROR(CheckWithin("a token", sequence.token(), 0, vocabulary_ - 1));
    const int room = std::min(context_, slot.pages * kPageTokens) - sequence.position();
    RETURN_IF_ERROR(
        CheckWithin("a draft's length", draft.depth(), 1, std::min(most_drafted_ / count, room)));
  }
  return absl::OkStatus();
}

}  // namespace yoke
