// The memory through which the GPUs of one host exchange 32-bit words without NCCL.
#pragma once

#include <vector_types.h>

#include <cstdint>

#include "common/program/exchange_limits.h"

namespace yoke::cuda {

inline constexpr int kMailboxWords = kMostDirectBytes / sizeof(uint32_t);

// A sender's rounds take turns in two slots. It cannot be two rounds ahead of a receiver, since in
// each round it receives too, so it never overwrites a word that has not been read.
inline constexpr int kMailboxSlots = 2;

// An inbox is uint32_t[sender][slot][kMailboxWords].
constexpr int64_t InboxBytes(int ranks) {
  return int64_t{sizeof(uint32_t)} * ranks * kMailboxSlots * kMailboxWords;
}

// One rank's view. All of the memory starts out zeroed.
struct Mailboxes {
  int rank = 0;
  int ranks = 0;
  // With peer-to-peer access, each rank has an inbox in its VRAM, and the outboxes are the others'.
  // Without it, one inbox in page-locked RAM serves all ranks, and is the only outbox.
  const uint32_t* inbox = nullptr;
  uint32_t* outboxes[kMaxDirectRanks - 1] = {};
  // In the rank's own VRAM. Each word counts its own rounds, so a kernel may divide the words among
  // its threads in any way, and differently on each rank.
  uint8_t* rounds = nullptr;  // [word]
  uint2* history = nullptr;   // [sender][word]: what was posted two rounds ago, and one round ago.
  // In page-locked RAM. Once it is set, by the host or by a wait that timed out, all waits end.
  uint32_t* stopped = nullptr;
  uint64_t timeout_nanoseconds = 0;
};

}  // namespace yoke::cuda
