// Ranks that keep tokens, page tables and KV as real ones do, with a hash for a model.
#pragma once

#include <cstdint>
#include <vector>

#include "coordinator/scheduler/scheduler.h"

namespace yoke::testing {

// With this bit in the seed, three in four tokens repeat the fifth last one.
inline constexpr uint64_t kEchoes = uint64_t{1} << 63;
// With this one too, 31 in 32 do.
inline constexpr uint64_t kMostlyEchoes = uint64_t{1} << 62;

// What the fake model draws after `tokens`. It depends on every one of them.
int32_t FakeNextToken(const std::vector<int32_t>& tokens, uint64_t seed, int vocabulary);

// What it draws in place of `token` under a mask: a token of its first full word, if any.
int32_t UnderMask(int32_t token, const std::vector<uint32_t>& mask);

// Fails the test on a step that breaks the protocol. Draws from what the slot's pages hold, so a
// page that was overwritten, or never filled, gives wrong tokens. What is freed is overwritten.
class FakeRanks {
 public:
  // A page is its tokens. A state is their number, and then all that have led to it.
  static constexpr TransferBuffers kBuffers = {kPageTokens * int64_t{4}, 4096};

  explicit FakeRanks(const SchedulerLimits& limits, std::span<std::byte> transfer_buffers = {});

  // A token's log-probability is minus its position.
  internal::StepReport Run(const internal::Step& step);

  double row_seconds = 0;  // A step takes a second, and this for each further row.
  double drafting_seconds = 0.01;
  int head_percent = 75;  // Of its draft tokens that are right, if those before are.

 private:
  struct Slot {
    internal::Admission admission;
    std::vector<int32_t> tokens;
    std::vector<int> pages;
    std::optional<int> next_position;
    int drafted = 0;  // Rows that may yet be taken back.
    bool has_halted = false;
  };

  void CopyPage(const internal::PageCopy& copy);
  void CopyState(const internal::PageCopy& copy);
  void RunChunk(const internal::Chunk& chunk, bool withholds, internal::StepReport& report);
  void Draft(const internal::DraftRequest& drafting, internal::StepReport& report);
  void AdvanceState(const internal::Chunk& chunk);
  int32_t& Kv(const Slot& slot, int position);

  SchedulerLimits limits_;
  std::span<int32_t> buffers_;
  std::vector<Slot> slots_;
  std::vector<int32_t> kv_, parked_;
  std::vector<std::vector<int32_t>> states_, parked_states_;  // The tokens that led to each.
};

}  // namespace yoke::testing
