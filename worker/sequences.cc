#include "worker/sequences.h"

#include "proto/step.pb.h"
#include "worker/layers/pass.h"

namespace yoke {
namespace {

Sampling SamplingOf(const internal::Admission& admission) {
  const internal::SamplingRule& rule = admission.sampling();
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

std::span<const int32_t> AsSpan(const google::protobuf::RepeatedField<int32_t>& values) {
  return {values.data(), static_cast<size_t>(values.size())};
}

}  // namespace

absl::StatusOr<Sequences> Sequences::Allocate(Backend& backend, const RankLayout& layout,
                                              int kv_pages, Parking parking) {
  ASSIGN_OR_RETURN(Buffer tables, backend.Allocate(layout.sequences.bytes));
  ASSIGN_OR_RETURN(Buffer pages, backend.Allocate(layout.page_bytes * kv_pages));
  return Sequences(backend, layout, std::move(tables), std::move(pages), std::move(parking));
}

Sequences::Sequences(Backend& backend, const RankLayout& layout, Buffer tables, Buffer pages,
                     Parking parking)
    : backend_(backend),
      layout_(layout.sequences),
      page_bytes_(layout.page_bytes),
      tables_(std::move(tables)),
      pages_(std::move(pages)),
      parking_(std::move(parking)) {}

uint32_t* Sequences::Mask(int slot) const {
  return At<uint32_t>(tables_, layout_.masks) + int64_t{slot} * layout_.mask_words;
}

void Sequences::CopyPage(const internal::PageCopy& copy) {
  if (page_bytes_ == 0) return;
  const auto page = [&](int number) { return pages_.get() + number * page_bytes_; };
  if (copy.kind() == internal::PageCopy::TO_PARKED) {
    backend_.CopyOut(page(copy.from()), parking_.Page(copy.to()), page_bytes_);
  } else if (copy.kind() == internal::PageCopy::FROM_PARKED) {
    backend_.CopyIn(parking_.Page(copy.from()), page(copy.to()), page_bytes_);
  } else {
    backend_.Copy(page(copy.from()), page(copy.to()), page_bytes_);
  }
}

void Sequences::Update(const internal::Step& step, Staging& staging) {
  for (const internal::PageCopy& copy : step.copies()) CopyPage(copy);
  for (const internal::Admission& admission : step.admissions()) {
    const int64_t slot = admission.slot();
    Sampling sampling = SamplingOf(admission);
    if (admission.sampling().masked()) sampling.allowed = Mask(admission.slot());
    staging.Upload<Sampling>({&sampling, 1}, At<Sampling>(tables_, layout_.sampling) + slot);
    staging.Upload(AsSpan(admission.tokens()), tokens().tokens + slot * layout_.tokens_per_slot);
  }
  for (const internal::PageGrant& grant : step.grants()) {
    const int64_t first = int64_t{grant.slot()} * layout_.pages_per_slot + grant.first();
    staging.Upload(AsSpan(grant.pages()), At<int32_t>(tables_, layout_.pages) + first);
  }
  for (const internal::Chunk& chunk : step.chunks()) {
    if (!chunk.allowed().empty()) {
      const auto words =
          static_cast<size_t>(layout_.mask_words);  // 0 on a rank that cannot sample.
      staging.Upload<uint32_t>({chunk.allowed().data(), words}, Mask(chunk.slot()));
    }
    if (!chunk.has_token()) continue;
    const int32_t token = chunk.token();
    const int64_t index = int64_t{chunk.slot()} * layout_.tokens_per_slot + chunk.position();
    staging.Upload<int32_t>({&token, 1}, tokens().tokens + index);
  }
}

TokenTable Sequences::tokens() const {
  return {At<int32_t>(tables_, layout_.tokens), layout_.tokens_per_slot};
}

const Sampling* Sequences::sampling() const { return At<Sampling>(tables_, layout_.sampling); }

KvLayer Sequences::kv() const {
  return {pages_.get(), page_bytes_, At<int32_t>(tables_, layout_.pages), layout_.pages_per_slot};
}

}  // namespace yoke
