#include "tests/coordinator/scheduler/fake_ranks.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"

namespace yoke::testing {

using internal::PageCopy;

int32_t FakeNextToken(const std::vector<int32_t>& tokens, uint64_t seed, int vocabulary) {
  uint64_t hash = seed;
  for (const int32_t token : tokens) hash = (hash + token + 1) * 0x9E3779B97F4A7C15;
  const int shift = (seed & kMostlyEchoes) != 0 ? 59 : 62;
  if (seed >= kEchoes && tokens.size() >= 5 && hash >> shift != 0) return tokens.end()[-5];
  return static_cast<int32_t>((hash >> 32) % vocabulary);
}

int32_t UnderMask(int32_t token, const std::vector<uint32_t>& mask) {
  const auto word = std::ranges::find(mask, ~0U);
  return word == mask.end() ? token : static_cast<int32_t>(word - mask.begin()) * 32 + token % 32;
}

FakeRanks::FakeRanks(const SchedulerLimits& limits, std::span<std::byte> transfer_buffers)
    : limits_(limits),
      buffers_(reinterpret_cast<int32_t*>(transfer_buffers.data()), transfer_buffers.size() / 4),
      slots_(limits.slots),
      kv_(static_cast<size_t>(limits.kv_pages) * kPageTokens),
      parked_(static_cast<size_t>(limits.ram_pages) * kPageTokens),
      states_(limits.slots + kMaxStepCheckpoints),
      parked_states_(limits.checkpoints) {}

void FakeRanks::CopyPage(const PageCopy& copy) {
  std::span<int32_t> from = kv_;
  std::span<int32_t> to = kv_;
  if (copy.kind() == PageCopy::SWAP_IN || copy.kind() == PageCopy::EXPORT_SWAPPED) from = parked_;
  if (copy.kind() == PageCopy::IMPORT) from = buffers_;
  if (copy.kind() == PageCopy::SWAP_OUT) to = parked_;
  if (copy.kind() == PageCopy::EXPORT || copy.kind() == PageCopy::EXPORT_SWAPPED) to = buffers_;
  ASSERT_LT(copy.from(), std::ssize(from) / kPageTokens);
  ASSERT_LT(copy.to(), std::ssize(to) / kPageTokens);
  std::ranges::copy(from.subspan(copy.from() * size_t{kPageTokens}, kPageTokens),
                    &to[copy.to() * size_t{kPageTokens}]);
}

void FakeRanks::CopyState(const PageCopy& copy) {
  const auto buffer = [&] { return buffers_.subspan(kBuffers.state_offset() / 4); };
  if (copy.kind() == PageCopy::IMPORT) {
    states_.at(copy.to()).assign(&buffer()[1], &buffer()[1 + buffer()[0]]);
  } else if (copy.kind() == PageCopy::EXPORT_SWAPPED) {
    const std::vector<int32_t>& state = parked_states_.at(copy.from());
    buffer()[0] = static_cast<int32_t>(state.size());
    std::ranges::copy(state, &buffer()[1]);
  } else {
    const auto& from = copy.kind() == PageCopy::SWAP_IN ? parked_states_ : states_;
    auto& to = copy.kind() == PageCopy::SWAP_OUT ? parked_states_ : states_;
    to.at(copy.to()) = from.at(copy.from());
  }
}

internal::StepReport FakeRanks::Run(const internal::Step& step) {
  for (const PageCopy& copy : step.page_copies()) CopyPage(copy);
  for (const PageCopy& copy : step.state_copies()) CopyState(copy);
  for (const int slot : step.freed_slots()) states_.at(slot) = {-1};
  for (const int page : step.freed_pages())
    std::fill_n(&kv_.at(page * size_t{kPageTokens}), kPageTokens, -1);
  for (const internal::Admission& admission : step.admissions()) {
    EXPECT_LE(admission.tokens_size(), limits_.context);
    slots_.at(admission.slot()) = {admission,
                                   {admission.tokens().begin(), admission.tokens().end()}};
  }
  for (const internal::PageGrant& grant : step.grants()) {
    std::vector<int>& pages = slots_.at(grant.slot()).pages;
    EXPECT_LE(grant.first(), std::ssize(pages));
    pages.resize(grant.first());
    pages.insert(pages.end(), grant.pages().begin(), grant.pages().end());
  }
  internal::StepReport report;
  report.set_number(step.number());
  std::set<int> slots;
  std::map<int, int> users;
  for (const internal::Chunk& chunk : step.chunks()) {
    for (const int page : slots_.at(chunk.slot()).pages) ++users[page];
  }
  int rows = 0;
  std::set<int> spare_slots;
  for (const internal::Chunk& chunk : step.chunks()) {
    EXPECT_TRUE(slots.insert(chunk.slot()).second) << "slot " << chunk.slot() << " is shared";
    const std::vector<int>& pages = slots_.at(chunk.slot()).pages;
    for (size_t i = chunk.position() / kPageTokens; i < pages.size(); ++i) {
      EXPECT_EQ(users[pages[i]], 1) << "page " << pages[i] << " is written while it is shared";
    }
    for (const internal::Checkpoint& checkpoint : chunk.checkpoints()) {
      EXPECT_TRUE(spare_slots.insert(checkpoint.slot()).second) << "a checkpoint is overwritten";
    }
    rows += chunk.rows();
    RunChunk(chunk, step.withholds_tokens(), report);
  }
  EXPECT_LE(rows, limits_.step_rows);
  report.set_seconds(1 + row_seconds * (rows - 1));
  if (step.has_draft()) {
    EXPECT_TRUE(limits_.drafts.has_head && rows == 0);
    Draft(step.draft(), report);
  }
  return report;
}

void FakeRanks::Draft(const internal::DraftRequest& drafting, internal::StepReport& report) {
  const int count = drafting.sequences_size();
  EXPECT_LE(drafting.depth(), MaxMtpDepth(count));
  for (int i = 0; i < count * drafting.depth(); ++i) report.add_outputs();
  for (int index = 0; index < count; ++index) {
    const auto& start = drafting.sequences(index);
    const Slot& slot = slots_.at(start.slot());
    std::vector<int32_t> seen(start.position());
    for (int i = 0; i < start.position(); ++i) seen[i] = Kv(slot, i);
    EXPECT_TRUE(!limits_.has_state || states_.at(start.slot()) == seen);
    seen.push_back(start.token());
    for (int depth = 0; depth < drafting.depth(); ++depth) {
      Kv(slot, start.position() + depth) = -1;
      const bool is_right = FakeNextToken(seen, 1, 100) < head_percent;
      const uint64_t seed = is_right ? slot.admission.sampling().seed() : 2;
      seen.push_back(FakeNextToken(seen, seed, limits_.vocabulary));
      report.mutable_outputs(depth * count + index)->set_token(seen.back());
    }
  }
  report.set_seconds(drafting_seconds * drafting.depth());
}

void FakeRanks::RunChunk(const internal::Chunk& chunk, bool withholds,
                         internal::StepReport& report) {
  Slot& slot = slots_.at(chunk.slot());
  const int taken_back = slot.next_position.value_or(chunk.position()) - chunk.position();
  ASSERT_TRUE(taken_back >= 0 && taken_back <= slot.drafted);
  ASSERT_GE(chunk.rows(), std::max(chunk.outputs(), 1));
  slot.tokens.resize(slot.tokens.size() - taken_back);
  const bool is_verify_batch = chunk.tokens_size() > 1;
  slot.drafted = is_verify_batch ? slot.drafted - taken_back + chunk.rows() : 0;
  if (slot.drafted > 0) {
    ASSERT_TRUE(withholds);
    slot.tokens.resize(std::min<size_t>(slot.tokens.size(), chunk.position()));
  }
  if (!chunk.tokens().empty()) {
    ASSERT_EQ(chunk.position(), std::ssize(slot.tokens)) << "a token is given twice";
    slot.tokens.insert(slot.tokens.end(), chunk.tokens().begin(), chunk.tokens().end());
  }
  const int end = chunk.position() + chunk.rows();
  slot.next_position = end;
  ASSERT_LT(end, limits_.context);
  // As on real ranks, only a single row halts, so a drafted end does not.
  if (chunk.rows() == 1 && chunk.position() >= slot.admission.prompt_length() &&
      std::ranges::count(slot.admission.halting_tokens(), slot.tokens.at(chunk.position())) > 0) {
    slot.has_halted = true;
  }
  if (limits_.has_state && !slot.has_halted) AdvanceState(chunk);
  for (int position = chunk.position(); position < end && !slot.has_halted; ++position) {
    Kv(slot, position) = slot.tokens.at(position);
  }
  for (int position = end - chunk.outputs() + 1; position <= end; ++position) {
    internal::OutputToken& output = *report.add_outputs();
    if (position < slot.admission.prompt_length()) {
      output.set_token(slot.tokens[position]);
    } else {
      ASSERT_TRUE(slot.drafted > 0 || position == std::ssize(slot.tokens)) << "drawn twice";
      std::vector<int32_t> seen(position);
      for (int i = 0; i < position; ++i) seen[i] = Kv(slot, i);
      const int words = chunk.token_masks().empty() ? 0 : DivideUp(limits_.vocabulary, 32);
      const int64_t rows_left = end - position + 1;
      ASSERT_GE(chunk.token_masks_size(), rows_left * words) << "a row lacks its mask";
      const auto mask = chunk.token_masks().end() - rows_left * words;
      const int32_t token =
          FakeNextToken(seen, slot.admission.sampling().seed(), limits_.vocabulary);
      output.set_token(UnderMask(token, {mask, mask + words}));
      if (!withholds) slot.tokens.push_back(output.token());
    }
    output.set_logprob(static_cast<float>(-position));
    for (int i = 0; i < slot.admission.sampling().top_logprobs(); ++i) {
      output.add_top_tokens(i);
      output.add_top_logprobs(static_cast<float>(-i));
    }
  }
}

void FakeRanks::AdvanceState(const internal::Chunk& chunk) {
  const auto first = [&](int count) {
    const std::vector<int32_t>& tokens = slots_.at(chunk.slot()).tokens;
    return std::vector(tokens.begin(), tokens.begin() + chunk.position() + count);
  };
  EXPECT_TRUE(chunk.position() == 0 || states_.at(chunk.slot()) == first(0))
      << "slot " << chunk.slot() << " has another state at " << chunk.position();
  states_.at(chunk.slot()) = first(chunk.rows());
  for (const internal::Checkpoint& mark : chunk.checkpoints())
    states_.at(mark.slot()) = first(mark.rows());
}

int32_t& FakeRanks::Kv(const Slot& slot, int position) {
  return kv_.at(slot.pages.at(position / kPageTokens) * kPageTokens + position % kPageTokens);
}

}  // namespace yoke::testing
