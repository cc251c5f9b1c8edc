#include "coordinator/speculation/speculator.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace yoke {
namespace {

// A speculative or constrained step cannot be queued ahead, so the ranks' wait for it is part of
// its cost.
double SecondsWithIdling(const internal::StepReport& report) {
  return report.seconds() + report.idle_seconds();
}

}  // namespace

Speculator::Speculator(const DraftLimits& limits, int stages, bool has_state)
    : limits_(limits), stages_(stages), has_state_(has_state), sizer_(limits.at_a_loss) {}

Speculator::Proposal Speculator::Propose(const Target& target) {
  const int room = std::clamp(target.most_rows - 1, 0, limits_.tokens);
  Draft draft = mtp_.Propose(target.tokens, room);
  follows_mtp_ = mtp_.is_fresh() && !target.awaits_outputs;
  if (!follows_mtp_) draft = target.ngrams.Propose(target.tokens, room);
  const DraftSizer::Choice choice = sizer_.Choose(draft.chances);
  if (limits_.has_head && !follows_mtp_) {
    const DraftSizer::Choice by_mtp = sizer_.ChooseToDraft(mtp_.ExpectedChances(room));
    if (by_mtp.tokens > 0 && by_mtp.gain >= choice.gain) return {MtpTokens(target, by_mtp.tokens)};
  }
  draft.tokens.resize(choice.tokens);
  return {.draft_tokens = std::move(draft.tokens)};
}

// A follow-up in vain holds up the last stage about as long as a useful one gains.
bool Speculator::IsLikely(std::span<const double> chances) const {
  return limits_.at_a_loss ||
         std::reduce(chances.begin(), chances.end(), 1.0, std::multiplies()) >= 0.5;
}

// In a pipeline, the head drafts for the follow-up too.
int Speculator::MtpTokens(const Target& target, int verified_tokens) const {
  if (stages_ == 1 || !IsLikely(mtp_.ExpectedChances(verified_tokens + 1))) return verified_tokens;
  return std::min({2 * verified_tokens + 1, kMaxVerifyRows - 1, target.most_rows - 1});
}

std::vector<int32_t> Speculator::ProposeFollowUp(const Target& target) {
  const std::span<const int32_t> sent = target.unverified;
  const int rows_in_flight = static_cast<int>(sent.size()) + 1;
  int rows = std::min(limits_.tokens + 1, target.most_rows);
  if (has_state_) rows = std::min(rows, kMaxVerifyRows - rows_in_flight);
  const int count = rows_in_flight - 1 + rows;
  const Draft draft = follows_mtp_ ? mtp_.Propose(target.tokens, count)
                                   : target.ngrams.Propose(target.tokens, count);
  const std::span<const double> chances = draft.chances;
  if (std::ssize(chances) <= rows_in_flight || !IsLikely(chances.first(rows_in_flight)) ||
      !std::equal(sent.begin(), sent.end(), draft.tokens.begin())) {
    return {};
  }
  const int tokens = sizer_.Choose(chances.subspan(rows_in_flight)).tokens;
  const auto first = draft.tokens.begin() + std::ssize(sent);
  return {first, tokens > 0 ? first + 1 + tokens : first};
}

void Speculator::TakeMtpDraft(std::span<const int32_t> tokens, const internal::StepReport& report) {
  mtp_.Take(tokens, {report.outputs().data(), report.outputs().data() + report.outputs_size()});
  sizer_.LearnDrafting(report.outputs_size(), SecondsWithIdling(report));
  use_.seconds += SecondsWithIdling(report);
}

void Speculator::Learn(const internal::StepReport& report, const Outcome& outcome) {
  const int rows = report.outputs_size();
  const int gained = outcome.gained_tokens;
  const double seconds =
      rows > 1 || outcome.is_constrained ? SecondsWithIdling(report) : report.seconds();
  if (!outcome.overlapped) sizer_.Learn(rows, seconds);
  mtp_.Fade();
  use_.drafted_tokens += outcome.draft_tokens;
  if (gained > 0) use_.accepted_tokens += outcome.draft_tokens - rows + gained;
  use_.seconds += seconds;
  use_.plain_seconds += rows > 1 ? gained * sizer_.plain_seconds() : seconds;
}

}  // namespace yoke
