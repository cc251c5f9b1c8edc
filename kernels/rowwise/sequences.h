// Row ops that keep a slot's state in step with its sequence.
#pragma once

#include "kernels/rowwise/team.h"

namespace yoke::rowwise {

// Moves the batch's last rows of each sequence into the ring buffer.
struct SaveHistory {
  static constexpr int kLanes = kBlockLanes;
  static constexpr int kParts = 4;
  History history;

  YOKE_PORTABLE static int parts() { return kParts; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int part) const {
    const auto [slot, position] = row.place();
    if (slot < 0 || row.Reaches(history.length)) return;
    const int count = history.width / kParts;
    const float* from = RowOf(history.rows, row.index) + int64_t{part} * count;
    Fill(team, history.InRing(slot, position) + int64_t{part} * count, count,
         [&](int i) { return from[i]; });
  }
};

// Fills the ring buffers of the batch's checkpoints. It comes before SaveHistory, and is applied to
// one row.
struct CheckpointHistory {
  static constexpr int kLanes = kBlockLanes;
  History history;
  int count = 0;
  StateCheckpoint checkpoints[kMaxStepCheckpoints];
  const int32_t* verify_checkpoints = nullptr;  // Stands in for `checkpoints`, if set.

  YOKE_PORTABLE int parts() const { return count * history.length; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& any, int part) const {
    const int index = part / history.length;
    const StateCheckpoint checkpoint = verify_checkpoints != nullptr
                                           ? StateCheckpoint{index, verify_checkpoints[index]}
                                           : checkpoints[index];
    const int back = part % history.length;
    const BatchRow row = {checkpoint.row, checkpoint.row + 1, any.places};
    if (checkpoint.slot < 0 || back > row.place().position) return;
    const float* from = history.At(row, back);
    Fill(team, history.InRing(checkpoint.slot, row.place().position - back), history.width,
         [&](int i) { return from[i]; });
  }
};

// A slot's stop tokens, and whether one has come.
struct Halts {
  int32_t tokens[kMaxHaltingTokens];  // The rest are -1.
  int32_t has_halted;
};

// Recurrent state cannot be rewound, so steps that were sent before a reply's end was known must
// not advance it. This turns the row of a stop token after the prompt, and all later ones, into
// padding.
struct Halt {
  static constexpr int kLanes = kWarpLanes;
  RowPlace* places = nullptr;
  TokenTable tokens;
  const Sampling* sampling = nullptr;
  Halts* halts = nullptr;

  YOKE_PORTABLE static int parts() { return 1; }

  template <class Team>
  YOKE_PORTABLE void operator()(Team team, const BatchRow& row, int /*part*/) const {
    team.Once([&] {
      const auto [slot, position] = places[row.index];
      if (slot < 0 || position < sampling[slot].prompt_length) return;
      const int32_t token = tokens.tokens[int64_t{slot} * tokens.slot_stride + position];
      for (const int32_t halting : halts[slot].tokens) {
        if (token == halting) halts[slot].has_halted = 1;
      }
      if (halts[slot].has_halted != 0) places[row.index].slot = -1;
    });
  }
};

}  // namespace yoke::rowwise
