#include "coordinator/service/choices.h"

#include <atomic>
#include <chrono>

#include "common/base/arithmetic.h"
#include "coordinator/memory/memory_guard.h"

namespace yoke {
namespace {

// Only one choice waits in the engine's queue if the copies of the prompt take more than this.
constexpr int64_t kMostQueuedBytes = 8 * kMib;

uint64_t NewGroup() {
  static std::atomic<uint64_t> last = 0;
  return ++last;
}

}  // namespace

Choices::Choices(RequestOf request_of, int samples)
    : request_of_(std::move(request_of)), samples_(samples), group_(NewGroup()) {}

absl::StatusOr<Choices> Choices::Start(const Service& service, RequestOf request_of, int prompts,
                                       int samples, const std::function<bool()>& is_abandoned) {
  Choices choices(std::move(request_of), samples);
  for (int index = 0; index < prompts; ++index) {
    v1::GenerateRequest request = choices.request_of_(index);
    ASSIGN_OR_RETURN(choices.prompts_.emplace_back(), service.Prepare(request, is_abandoned));
    choices.prompt_tokens_ += static_cast<int>(choices.prompts_.back()->prompt.tokens.size());
    if (index == 0) choices.request_ = std::move(request);
  }
  const PreparedPrompt& first = *choices.prompts_.front();
  choices.model_name_ = service.names()[first.model];
  ASSIGN_OR_RETURN(choices.lease_, service.Lease(first));
  RETURN_IF_ERROR(choices.Refill());
  return choices;
}

absl::Status Choices::Poll(Receiver receive) {
  std::chrono::milliseconds patience = kClientCheckInterval;
  for (const auto& [index, generation] : open_) {
    ASSIGN_OR_RETURN(auto news, generation->Next(std::exchange(patience, {})));
    if (news) receive(index, *std::move(news));
  }
  std::erase_if(open_, [](const auto& choice) { return choice.second->finished(); });
  return absl::OkStatus();
}

absl::Status Choices::Refill() {
  while (started_ < count() && HasRoomFor(*prompts_[started_ / samples_])) {
    const int prompt = started_ / samples_;
    const SampleOptions sample{started_ % samples_, group_, /*is_accepted=*/started_ > 0};
    ASSIGN_OR_RETURN(auto generation,
                     Generation::Start(request_, prompts_[prompt], lease_, sample));
    open_.emplace_back(started_++, std::move(generation));
    if (started_ % samples_ != 0) continue;
    prompts_[prompt].reset();
    request_ = started_ < count() ? request_of_(prompt + 1) : v1::GenerateRequest();
  }
  return absl::OkStatus();
}

// With a second round in the queue, a slot that comes free does not wait for this thread.
bool Choices::HasRoomFor(const PreparedPrompt& prompt) const {
  const int64_t open = std::ssize(open_);
  if (open == 0) return true;
  // The engine may not have made its copies for the open ones yet, so they count too.
  const int64_t bytes = (open + 1) * prompt.engine_bytes;
  const int queued = bytes < kMostQueuedBytes ? prompt.slots : 1;
  return open < prompt.slots + queued && HasSpareMemory(bytes);
}

}  // namespace yoke
