// Runs a program: binds its ops to memory, and queues their kernels on the back end.
#pragma once

#include <functional>
#include <span>

#include "common/program/ops.h"
#include "kernels/backend.h"
#include "kernels/history.h"
#include "kernels/images.h"
#include "worker/collectives/collectives.h"

namespace yoke {

class ExpertOffload;

// The memory at `offset_bytes` in `buffer`.
template <typename T>
T* At(const Buffer& buffer, int64_t offset_bytes) {
  return reinterpret_cast<T*>(buffer.get() + offset_bytes);
}

// A rank's device and its place among the others.
struct RankContext {
  Backend& backend;
  Collectives* collectives = nullptr;  // Null if this is the only rank.
  int rank = 0;
};

// Where a WeightsLayout was loaded.
struct WeightMemory {
  const std::byte* device = nullptr;
  const std::byte* host = nullptr;
};

// The memory of each op::Buffer, from the batch's first row on.
struct Activations {
  Rows residual, working, carried, looked_up, output;

  // Those of a batch that starts at `first_row` of this one. They overlap no earlier row's.
  Activations From(int first_row) const;
};

// For the vision encoder: the batch's rows are an image's patches from `first` on.
struct PatchBand {
  const uint8_t* pixels = nullptr;
  ImageGrid grid;
  int first = 0;
  PatchHeads heads;
};

// All that a program is bound to for one batch. A program needs only what its ops name.
struct Pass {
  RankContext context;
  WeightMemory weights;
  Batch batch;
  Activations activations;

  TokenTable tokens;
  KvLayer kv;       // With `base` at the start of the first page,
  SlotState state;  // and of the first slot's state.
  ImageSpans images;
  const Sampling* sampling = nullptr;  // By slot.
  SampledToken* sampled = nullptr;     // By row.

  ExpertOffload* offload = nullptr;
  std::function<void(Rows embeddings)> insert_images;
  std::function<void()> await_ngrams;  // Fills `activations.looked_up`.
  PatchBand band;
};

// Queues the ops in order, and allocates no device memory, so a CUDA graph can capture it.
void RunOps(std::span<const Op> ops, const Pass& pass);

}  // namespace yoke
