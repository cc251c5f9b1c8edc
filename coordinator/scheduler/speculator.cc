#include "coordinator/scheduler/speculator.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace yoke {
namespace {

// The ranks stood idle while such a step was made.
double SecondsWithIdling(const internal::StepReport& report) {
  return report.seconds() + report.idle_seconds();
}

}  // namespace

Speculator::Speculator(const DraftLimits& limits, int stages, bool has_state)
    : limits_(limits), stages_(stages), has_state_(has_state), sizer_(limits.at_a_loss) {}

Speculator::Move Speculator::Open(const Sequence& sequence, ContextDrafter& context) {
  const int room = std::clamp(sequence.window_room() - 1, 0, limits_.tokens);
  Draft draft = head_.Propose(sequence.tokens(), room);
  follows_head_ = head_.is_fresh() && !sequence.awaits_outputs();
  if (!follows_head_) draft = context.Propose(sequence.tokens(), room);
  const WindowSizer::Choice choice = sizer_.Choose(draft.chances);
  if (limits_.has_head && !follows_head_) {
    const WindowSizer::Choice hoped = sizer_.ChooseToDraft(head_.Prospects(room));
    if (hoped.tokens > 0 && hoped.gain >= choice.gain) return {HeadTokens(sequence, hoped.tokens)};
  }
  draft.tokens.resize(choice.tokens);
  return {.guesses = std::move(draft.tokens)};
}

// A wrong window holds up the last stage about as long as a right one gains.
bool Speculator::IsLikely(std::span<const double> chances) const {
  return limits_.at_a_loss ||
         std::reduce(chances.begin(), chances.end(), 1.0, std::multiplies()) >= 0.5;
}

int Speculator::HeadTokens(const Sequence& sequence, int window_tokens) const {
  if (stages_ == 1 || !IsLikely(head_.Prospects(window_tokens + 1))) return window_tokens;
  return std::min({2 * window_tokens + 1, kMostWindowRows - 1, sequence.window_room() - 1});
}

std::vector<int32_t> Speculator::FollowUp(const Sequence& sequence, ContextDrafter& context) {
  const std::span<const int32_t> sent = sequence.guesses();
  const int rows_in_flight = static_cast<int>(sent.size()) + 1;
  int rows = std::min(limits_.tokens + 1, sequence.window_room());
  if (has_state_) rows = std::min(rows, kMostWindowRows - rows_in_flight);
  const int count = rows_in_flight - 1 + rows;
  const Draft draft = follows_head_ ? head_.Propose(sequence.tokens(), count)
                                    : context.Propose(sequence.tokens(), count);
  const std::span<const double> chances = draft.chances;
  if (std::ssize(chances) <= rows_in_flight || !IsLikely(chances.first(rows_in_flight)) ||
      !std::equal(sent.begin(), sent.end(), draft.tokens.begin())) {
    return {};
  }
  const int tokens = sizer_.Choose(chances.subspan(rows_in_flight)).tokens;
  const auto first = draft.tokens.begin() + std::ssize(sent);
  return {first, tokens > 0 ? first + 1 + tokens : first};
}

void Speculator::TakeDraft(const Sequence& sequence, const internal::StepReport& report,
                           DraftUse& use) {
  head_.Take(sequence.tokens(),
             {report.outputs().data(), report.outputs().data() + report.outputs_size()});
  sizer_.LearnDrafting(report.outputs_size(), SecondsWithIdling(report));
  use.seconds += SecondsWithIdling(report);
}

void Speculator::Learn(const internal::StepReport& report, const Outcome& outcome, DraftUse& use) {
  const int rows = report.outputs_size();
  const double seconds = rows > 1 ? SecondsWithIdling(report) : report.seconds();
  if (!outcome.overlapped) sizer_.Learn(rows, seconds);
  head_.Fade();
  use.drafted_tokens += outcome.guesses;
  if (outcome.tokens > 0) use.accepted_tokens += outcome.guesses - rows + outcome.tokens;
  use.seconds += seconds;
  use.plain_seconds += rows > 1 ? outcome.tokens * sizer_.plain_seconds() : seconds;
}

}  // namespace yoke
