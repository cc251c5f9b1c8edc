#include "coordinator/speculation/speculator.h"

#include <algorithm>
#include <functional>
#include <numeric>

#include "common/base/op_limits.h"

namespace yoke {
namespace {

// A speculative or constrained step cannot be queued ahead, so the ranks' wait for it is part of
// its cost.
double SecondsWithIdling(const internal::StepReport& report) {
  return report.seconds() + report.idle_seconds();
}

}  // namespace

Speculator::Speculator(const DraftLimits& limits, int stages, bool has_state)
    : limits_(limits), stages_(stages), has_state_(has_state) {
  for (int sequences = 1; sequences <= limits.sequences; ++sequences) {
    sizers_.emplace_back(limits, sequences);
  }
}

int Speculator::RoomOf(const Target& target) const {
  return std::clamp(target.most_rows - 1, 0, limits_.tokens);
}

Speculator::Proposal Speculator::Propose(std::span<const Target> targets) {
  std::vector<Draft> drafts;
  bool has_drafted = false;
  for (const Target& target : targets) {
    auto& [ngrams, mtp, follows_mtp] = target.sources;
    Draft by_mtp = mtp_.Propose(mtp, target.tokens, RoomOf(target));
    follows_mtp = mtp.is_fresh() && !target.awaits_outputs;
    has_drafted |= follows_mtp;
    drafts.push_back(follows_mtp ? std::move(by_mtp)
                                 : ngrams.Propose(target.tokens, RoomOf(target)));
  }
  const DraftSizer::Choice choice = SizerFor(targets.size()).Choose(drafts);
  if (limits_.has_head && !has_drafted) {
    const DraftSizer::Choice by_mtp = ChooseToDraft(targets);
    if (by_mtp.depth() > 0 && by_mtp.gain >= choice.gain) {
      return {MtpDepth(targets.front(), by_mtp.depth())};
    }
  }
  Proposal proposal;
  for (size_t i = 0; choice.depth() > 0 && i < drafts.size(); ++i) {
    proposal.drafts.emplace_back(std::move(drafts[i].tokens)).resize(choice.tokens[i]);
  }
  return proposal;
}

DraftSizer::Choice Speculator::ChooseToDraft(std::span<const Target> targets) {
  const int depth = MaxMtpDepth(static_cast<int>(targets.size()));
  std::vector<Draft> drafts;
  for (const Target& target : targets) {
    drafts.push_back({.chances = mtp_.ExpectedChances(std::min(RoomOf(target), depth))});
  }
  return SizerFor(targets.size()).ChooseToDraft(drafts);
}

// A follow-up in vain holds up the last stage about as long as a useful one gains.
bool Speculator::IsLikely(std::span<const double> chances) const {
  return limits_.at_a_loss ||
         std::reduce(chances.begin(), chances.end(), 1.0, std::multiplies()) >= 0.5;
}

// In a pipeline, the head drafts for the follow-up too.
int Speculator::MtpDepth(const Target& target, int verified_tokens) const {
  if (stages_ == 1 || !IsLikely(mtp_.ExpectedChances(verified_tokens + 1))) return verified_tokens;
  return std::min({2 * verified_tokens + 1, kMaxVerifyRows - 1, target.most_rows - 1});
}

std::vector<int32_t> Speculator::ProposeFollowUp(const Target& target) {
  const std::span<const int32_t> sent = target.unverified;
  const int rows_in_flight = static_cast<int>(sent.size()) + 1;
  int rows = std::min(limits_.tokens + 1, target.most_rows);
  if (has_state_) rows = std::min(rows, kMaxVerifyRows - rows_in_flight);
  const int count = rows_in_flight - 1 + rows;
  auto& [ngrams, mtp, follows_mtp] = target.sources;
  const Draft draft =
      follows_mtp ? mtp_.Propose(mtp, target.tokens, count) : ngrams.Propose(target.tokens, count);
  const std::span<const double> chances = draft.chances;
  if (std::ssize(chances) <= rows_in_flight || !IsLikely(chances.first(rows_in_flight)) ||
      !std::equal(sent.begin(), sent.end(), draft.tokens.begin())) {
    return {};
  }
  const Draft rest = {.chances = {chances.begin() + rows_in_flight, chances.end()}};
  const int tokens = SizerFor(1).Choose({&rest, 1}).depth();
  const auto first = draft.tokens.begin() + std::ssize(sent);
  return {first, tokens > 0 ? first + 1 + tokens : first};
}

void Speculator::LearnDrafting(const internal::StepReport& report, int sequences, int depth) {
  SizerFor(sequences).LearnDrafting(depth, SecondsWithIdling(report));
  use_.seconds += SecondsWithIdling(report);
}

void Speculator::Learn(const internal::StepReport& report, const Outcome& outcome) {
  DraftSizer& sizer = SizerFor(outcome.sequences);
  const bool verifies = outcome.draft_tokens > 0;
  const double seconds =
      verifies || outcome.is_constrained ? SecondsWithIdling(report) : report.seconds();
  if (!outcome.overlapped) sizer.Learn(outcome.draft_tokens, seconds);
  mtp_.Fade();
  use_.drafted_tokens += outcome.draft_tokens;
  use_.accepted_tokens += outcome.accepted_tokens;
  use_.seconds += seconds;
  use_.plain_seconds +=
      verifies ? outcome.gained_tokens * sizer.plain_seconds() / outcome.sequences : seconds;
}

}  // namespace yoke
