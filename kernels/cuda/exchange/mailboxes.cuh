// The direct exchange of one word, for any kernel to call. In each round of an index, every rank
// calls Send and later Receive: in one thread, or in two kernels of one stream.
//
// A word has arrived when its slot changes. Unlike a round number beside each word, as in NCCL's LL
// protocol, that puts no extra bytes on PCIe; and unlike a flag after the data, it needs no fence,
// no order among the writes, and no second trip across the bus.
#pragma once

#include "kernels/cuda/exchange/mailboxes.h"
#include "kernels/cuda/primitives.cuh"

namespace yoke::cuda {

// Posted in place of a word that the slot holds already. It is a signalling NaN, which no
// arithmetic gives, and is itself sent as another NaN.
inline constexpr uint32_t kUnchanged = 0xFFA5A5A5U;

YOKE_DEVICE int InboxIndex(int sender, uint8_t round, int index) {
  return (sender * kMailboxSlots + round % kMailboxSlots) * kMailboxWords + index;
}

// Does not wait.
YOKE_DEVICE void Send(const Mailboxes& boxes, int index, uint32_t word) {
  uint2& history = boxes.history[boxes.rank * kMailboxWords + index];
  const uint2 before = history;
  const uint8_t round = boxes.rounds[index] + 1;
  if (word == kUnchanged) ++word;
  const uint32_t posted = word == before.x ? kUnchanged : word;
#pragma unroll
  for (volatile uint32_t* outbox : boxes.outboxes) {
    if (outbox != nullptr) outbox[InboxIndex(boxes.rank, round, index)] = posted;
  }
  history = {before.y, posted};
  boxes.rounds[index] = round;
}

// Paces the polls of one wait.
class Backoff {
 public:
  // Returns false if the wait is to be given up. The pauses grow, since polls of RAM take PCIe
  // bandwidth from the copies of experts.
  YOKE_DEVICE bool Pause(const Mailboxes& boxes) {
    constexpr unsigned kEagerPolls = 16;
    constexpr unsigned kPollsPerCheck = 64;
    constexpr unsigned kGrowthNanoseconds = 16;
    constexpr unsigned kLongestNanoseconds = 4096;
    if (++polls_ < kEagerPolls) return true;
    __nanosleep(min(polls_, kLongestNanoseconds / kGrowthNanoseconds) * kGrowthNanoseconds);
    if (polls_ % kPollsPerCheck != 0) return true;
    uint64_t now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    if (deadline_ == 0) deadline_ = now + boxes.timeout_nanoseconds;
    volatile uint32_t& stopped = *boxes.stopped;
    if (now > deadline_) stopped = 1;
    return stopped == 0;
  }

 private:
  unsigned polls_ = 0;
  uint64_t deadline_ = 0;
};

// Waits for the other ranks' words, and puts each at its rank. Returns false if it is stopped
// first.
YOKE_DEVICE bool Receive(const Mailboxes& boxes, int index, uint32_t (&words)[kMaxDirectRanks]) {
  const auto is_peer = [&](int rank) { return rank < boxes.ranks && rank != boxes.rank; };
  const volatile uint32_t* inbox = boxes.inbox;
  const uint8_t round = boxes.rounds[index];
  uint2 before[kMaxDirectRanks];
  uint32_t posted[kMaxDirectRanks];
#pragma unroll
  for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
    if (is_peer(rank)) before[rank] = boxes.history[rank * kMailboxWords + index];
  }
  for (Backoff backoff;;) {
    bool has_all = true;
#pragma unroll
    for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
      if (is_peer(rank)) posted[rank] = inbox[InboxIndex(rank, round, index)];
    }
#pragma unroll
    for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
      has_all &= !is_peer(rank) || posted[rank] != before[rank].x;
    }
    if (has_all) break;
    if (!backoff.Pause(boxes)) return false;
  }
#pragma unroll
  for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
    if (!is_peer(rank)) continue;
    words[rank] = posted[rank] == kUnchanged ? before[rank].x : posted[rank];
    boxes.history[rank * kMailboxWords + index] = {before[rank].y, posted[rank]};
  }
  return true;
}

// Adds the terms in rank order, so that all ranks get the same bits. `own` is what this rank sent,
// and is also the result if the wait is stopped.
YOKE_DEVICE float ReceiveSum(const Mailboxes& boxes, int index, float own) {
  uint32_t words[kMaxDirectRanks];
  if (!Receive(boxes, index, words)) return own;
  float sum = -0.0F;  // Adding to it changes no term, not even a zero's sign.
#pragma unroll
  for (int rank = 0; rank < kMaxDirectRanks; ++rank) {
    if (rank < boxes.ranks) sum += rank == boxes.rank ? own : __uint_as_float(words[rank]);
  }
  return sum;
}

}  // namespace yoke::cuda
