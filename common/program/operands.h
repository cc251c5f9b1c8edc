// What a program's ops read and write. These hold offsets and no pointers, so the planner can
// measure a program without memory, and a worker can bind one to other memory in each step.
#pragma once

#include <cstdint>

#include "common/base/weight_type.h"
#include "common/program/conventions.h"

namespace yoke::op {

// The buffers that a pass binds. Each has a row of floats for each token of the batch.
enum class Buffer : uint8_t {
  kNone,
  kResidual,
  kWorking,   // Temporary activations, which ProgramBuilder::Rows hands out.
  kCarried,   // What blocks leave for later ones beside the residual. It travels with that.
  kLookedUp,  // The n-gram embeddings that the host has read.
  kOutput,    // Logits, or an image's embeddings.
};

// Float32 activations.
struct Rows {
  Buffer buffer = Buffer::kNone;
  int width = 0;   // From one row to the next.
  int offset = 0;  // The summed widths of the activations that lie before these in the buffer.
  int column = 0;  // Where in each row the values start.

  Rows From(int first) const { return {buffer, width, offset, column + first}; }
  Rows Next() const { return {buffer, width, offset + width}; }  // In the buffer.
  bool empty() const { return buffer == Buffer::kNone; }
  bool operator==(const Rows&) const = default;
};

// Activations as a GEMM takes them, in the back end's own precision and scratch memory. One is
// alive at a time, so an op reads what the last op with such an output wrote.
struct Packed {
  int width = 0;
  int count = 1;  // Of equal ones, for a BatchedGemm.
};

// Weights that were converted to float32, or a table of int32.
struct Vector {
  int64_t offset_bytes = -1;

  bool empty() const { return offset_bytes < 0; }
  bool operator==(const Vector&) const = default;
};

// Weights in their quantised form.
struct Matrix {
  int64_t offset_bytes = 0;
  int rows = 0;     // Outputs.
  int columns = 0;  // Inputs.
  WeightType type = WeightType::kF32;
  bool is_on_host = false;  // In page-locked RAM, which the device reads over PCIe.
  float scale = 1;          // Of the stored weights.

  bool empty() const { return rows == 0; }
  int64_t bytes() const { return rows * WeightBytes(type, columns); }
};

// `rows` after an RMS norm, which the op that reads them applies on the way.
struct Normed {
  Rows rows;
  Vector weights;  // Empty for ones.
  float epsilon = 0;
  bool divides = true;  // Or else the rows are taken as they are.

  bool operator==(const Normed&) const = default;
};

// Where an output goes: rows = (keep ? rows : 0) + scale * output.
struct Sum {
  Rows rows;
  bool keep = true;
  float scale = 1;
};

// A residual of hyper-connections: `count` streams, side by side in each row.
struct Streams {
  Rows rows;
  int count = 0;
};

// What each row keeps between reading the streams and writing them.
struct StreamFactors {
  static constexpr int kFloats = 24;
  Rows rows;
};

// Part of each KV page: `tables` tables, each with a vector for every `ratio` tokens.
struct PagedCache {
  int64_t offset_bytes = 0;
  int tables = 0;
  int width = 0;
  int ratio = 1;

  bool empty() const { return tables == 0; }
};

// Part of each sequence's recurrent state.
struct State {
  int64_t offset_bytes = 0;
};

// `width` values at each of a sequence's last `length` positions: in `rows` for this batch, and in
// a ring buffer for the batches before.
struct History {
  Rows rows;
  int width = 0;
  int length = 0;
  State ring;
};

struct Rope {
  Vector frequencies;  // Radians per position, for each pair.
  int rotary_dim = 0;
  RopePairs pairs = RopePairs::kHalves;
  bool is_at_end = false;  // Of a head. Otherwise its first values rotate.
  float magnitude = 1;
  // M-RoPE: how many pairs follow an image's rows and columns instead of the time.
  int row_pairs = 0;
  int column_pairs = 0;
};

// A table with a row for each of a layer's experts, for each of their matrices. Any may be empty.
struct ExpertTables {
  Vector gate, up, down;
};

// The three matrices of one expert. Their offsets are from the start of its slot.
struct ExpertSlot {
  Matrix gate, up, down;
  int64_t bytes = 0;
};

}  // namespace yoke::op
