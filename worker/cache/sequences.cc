#include "worker/cache/sequences.h"

#include <algorithm>

#include "kernels/rowwise/row_op.h"
#include "proto/step.pb.h"
#include "worker/runner/runner.h"

namespace yoke {
namespace {

Sampling SamplingOf(const internal::Admission& admission) {
  const internal::SamplingParams& rule = admission.sampling();
  return {.repetition_penalty = rule.repetition_penalty(),
          .presence_penalty = rule.presence_penalty(),
          .frequency_penalty = rule.frequency_penalty(),
          .temperature = rule.temperature(),
          .top_k = rule.top_k(),
          .top_p = rule.top_p(),
          .min_p = rule.min_p(),
          .prompt_length = admission.prompt_length(),
          .top_logprobs = rule.top_logprobs(),
          .seed = rule.seed()};
}

template <typename T>
std::span<const T> AsSpan(const google::protobuf::RepeatedField<T>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

std::vector<ImageSpan> SpansOf(const internal::Admission& admission) {
  std::vector<ImageSpan> spans(1);
  for (const internal::Image& image : admission.images()) {
    const int time = spans.back().At(image.position()).time;
    spans.push_back({image.position(), time, {image.height(), image.width()}});
  }
  std::ranges::reverse(spans);
  return spans;
}

int64_t StoredBytes(const RankLayout& layout, const v1::Plan& plan) {
  return layout.state_slots * layout.state_bytes + plan.kv_pages() * layout.page_bytes;
}

}  // namespace

static_assert(sizeof(rowwise::Halts) == kHaltsBytes && sizeof(LogitBias) == kLogitBiasBytes);

absl::StatusOr<Sequences> Sequences::Allocate(Backend& backend, HostPools& pools,
                                              const RankLayout& layout, const v1::Plan& plan,
                                              int node) {
  ASSIGN_OR_RETURN(SwapSpace pages, SwapSpace::Map(pools, "conversations", layout.page_bytes,
                                                   plan.parked_pages(), node));
  ASSIGN_OR_RETURN(SwapSpace states, SwapSpace::Map(pools, "checkpoints", layout.state_bytes,
                                                    plan.parked_states(), node));
  ASSIGN_OR_RETURN(Buffer tables, backend.Allocate(layout.sequences.bytes));
  ASSIGN_OR_RETURN(Buffer stored, backend.Allocate(StoredBytes(layout, plan)));
  return Sequences(backend, layout, plan, std::move(tables), std::move(stored), std::move(states),
                   std::move(pages));
}

Sequences::Sequences(Backend& backend, const RankLayout& layout, const v1::Plan& plan,
                     Buffer tables, Buffer stored, SwapSpace swapped_states,
                     SwapSpace swapped_pages)
    : backend_(backend),
      layout_(layout.sequences),
      kv_type_(layout.kv_type),
      tables_(std::move(tables)),
      stored_(std::move(stored)),
      stored_bytes_(StoredBytes(layout, plan)),
      states_(backend, stored_.get(), layout.state_bytes, layout.state_slots,
              std::move(swapped_states)),
      pages_(backend, stored_.get() + layout.state_slots * layout.state_bytes, layout.page_bytes,
             plan.kv_pages(), std::move(swapped_pages)),
      known_(layout.widths.looked_up > 0 ? plan.parallel() : 0) {}

void Sequences::ShareWith(ExpertOffload* offload) {
  states_.ShareWith(offload);
  pages_.ShareWith(offload);
}

void Sequences::Connect(std::byte* memory, const PortableLayout& layout, int rank) {
  pages_.Connect({backend_, memory, layout.page, rank});
  states_.Connect({backend_, memory + layout.buffers().state_offset(), layout.state, rank});
}

void Sequences::Update(const internal::Step& step, Staging& staging) {
  states_.Copy(step.state_copies());
  pages_.Copy(step.page_copies());
  for (const int slot : step.freed_slots()) states_.Free(slot);
  for (const int page : step.freed_pages()) pages_.Free(page);
  for (const internal::Admission& admission : step.admissions()) Admit(admission, staging);
  for (const internal::PageGrant& grant : step.grants()) {
    for (const int page : grant.pages()) pages_.Take(page);
    const int64_t first = int64_t{grant.slot()} * layout_.pages_per_slot + grant.first();
    staging.Upload(AsSpan(grant.pages()), At<int32_t>(tables_, layout_.pages) + first);
  }
  verify_masks_ = 0;
  for (const internal::Chunk& chunk : step.chunks()) Prepare(chunk, staging);
  // A rejected draft's masks may reach into the positions that the head drafts for.
  for (const auto& sequence : step.draft().sequences()) SetMasks(sequence.slot(), {}, staging);
}

// Locking twice the rows' KV takes less time than computing them, even on the fastest card.
void Sequences::PrepareSwap(int prefill_rows) {
  const int64_t bytes = 2 * pages_.block_bytes() * (prefill_rows / kPageTokens);
  if (bytes > 0) states_.PrepareSwap(bytes - pages_.PrepareSwap(bytes));
}

void Sequences::UploadSampling(const internal::Admission& admission, Staging& staging) {
  const int64_t slot = admission.slot();
  Sampling sampling = SamplingOf(admission);
  if (layout_.biases_per_slot > 0) {  // Only a rank that can sample has room for them.
    std::vector<LogitBias> biases;
    for (const internal::LogitBias& entry : admission.sampling().logit_biases()) {
      biases.push_back({entry.token(), entry.bias()});
    }
    LogitBias* table = At<LogitBias>(tables_, layout_.biases) + slot * layout_.biases_per_slot;
    staging.Upload<LogitBias>(biases, table);
    sampling.biases = table;
    sampling.bias_count = static_cast<int32_t>(biases.size());
  }
  staging.Upload<Sampling>({&sampling, 1}, At<Sampling>(tables_, layout_.sampling) + slot);
}

void Sequences::UploadMasks(const internal::Chunk& chunk, Staging& staging) {
  if (layout_.mask_words == 0) return;  // The rank cannot sample.
  const int count = chunk.token_masks_size() / layout_.mask_words;
  const int64_t index = count == 1 ? chunk.slot() : layout_.slots + verify_masks_;
  if (count > 1) verify_masks_ += count;
  uint32_t* words = At<uint32_t>(tables_, layout_.masks) + index * layout_.mask_words;
  staging.Upload(AsSpan(chunk.token_masks()), words);
  SetMasks(chunk.slot(), {words, chunk.position() + chunk.rows() - count, count}, staging);
}

void Sequences::SetMasks(int slot, const RowMasks& masks, Staging& staging) {
  staging.Upload<RowMasks>({&masks, 1}, &At<Sampling>(tables_, layout_.sampling)[slot].masks);
}

void Sequences::Admit(const internal::Admission& admission, Staging& staging) {
  const int64_t slot = admission.slot();
  UploadSampling(admission, staging);
  staging.Upload(AsSpan(admission.tokens()), tokens().tokens + slot * layout_.tokens_per_slot);
  if (!known_.empty()) known_[slot].assign(admission.tokens().begin(), admission.tokens().end());
  states_.Take(admission.slot());
  rowwise::Halts halts = {};
  std::ranges::fill(halts.tokens, -1);
  std::ranges::copy(admission.halting_tokens(), halts.tokens);
  staging.Upload<rowwise::Halts>({&halts, 1}, At<rowwise::Halts>(tables_, layout_.halts) + slot);
  if (!layout_.has_images) return;
  staging.Upload<ImageSpan>(SpansOf(admission), images().spans + slot * ImageSpans::kSlotStride);
}

void Sequences::Prepare(const internal::Chunk& chunk, Staging& staging) {
  for (const internal::Checkpoint& checkpoint : chunk.checkpoints())
    states_.Take(checkpoint.slot());
  if (!chunk.token_masks().empty()) UploadMasks(chunk, staging);
  if (chunk.tokens().empty()) return;
  SetTokens({chunk.slot(), chunk.position()}, AsSpan(chunk.tokens()), staging);
}

void Sequences::SetTokens(RowPlace first, std::span<const int32_t> given, Staging& staging) {
  staging.Upload(given,
                 tokens().tokens + int64_t{first.slot} * layout_.tokens_per_slot + first.position);
  if (known_.empty() || first.position > std::ssize(known_[first.slot])) return;
  std::vector<int32_t>& known = known_[first.slot];
  known.resize(first.position);  // The rest was a wrong draft.
  known.insert(known.end(), given.begin(), given.end());
}

void Sequences::Halt(int rows, RowPlace* places) const {
  if (rows == 0 || states_.block_bytes() == 0) return;
  backend_.Apply({rows}, rowwise::Halt{places, tokens(), sampling(),
                                       At<rowwise::Halts>(tables_, layout_.halts)});
}

std::span<const int32_t> Sequences::TokensUpTo(RowPlace place) {
  std::vector<int32_t>& known = known_[place.slot];
  if (const int64_t count = std::ssize(known); place.position >= count) {
    known.resize(place.position + 1);
    backend_.CopyOut(tokens().tokens + int64_t{place.slot} * layout_.tokens_per_slot + count,
                     &known[count], (std::ssize(known) - count) * int64_t{sizeof(int32_t)});
  }
  return std::span(known).first(place.position + 1);
}

TokenTable Sequences::tokens() const {
  return {At<int32_t>(tables_, layout_.tokens), layout_.tokens_per_slot};
}

const Sampling* Sequences::sampling() const { return At<Sampling>(tables_, layout_.sampling); }

ImageSpans Sequences::images() const {
  return {layout_.has_images ? At<ImageSpan>(tables_, layout_.images) : nullptr};
}

KvLayer Sequences::kv() const {
  return {.base = pages_.data(),
          .page_stride_bytes = pages_.block_bytes(),
          .page_table = At<int32_t>(tables_, layout_.pages),
          .slot_stride = layout_.pages_per_slot,
          .type = kv_type_};
}

}  // namespace yoke
