// Brings a GEMV's inputs into shared memory: as floats for float weights, and for quantised ones in
// 8 bits with a scale for each group.
#pragma once

#include "kernels/cuda/gemm/gemv_shape.h"
#include "kernels/cuda/gemm/staged_group.cuh"

namespace yoke::cuda {

// Normalised rows if `halves` is null, and otherwise float16 values.
struct GemvInput {
  Normed normed;
  const half* halves;
};

// The division by the RMS is left to the epilogue, which saves a barrier. Only if `kMany` may there
// be several normalised rows. The order of a row's sum of squares does not depend on that.
template <bool kMany>
class StagedInput {
 public:
  // For `vectors` consecutive vectors from number `first` on. Reads only the norm's weights.
  YOKE_DEVICE StagedInput(const GemvShape& shape, const GemvInput& input, int first, int vectors)
      : shape_(shape), input_(input), vectors_(vectors), first_piece_(first * RowPieces()) {
    if (input.halves == nullptr) weights_ = ReadWeights(threadIdx.x);
  }

  // Whole warps iterate together, since neighbouring lanes exchange their maxima.
  YOKE_DEVICE void Load() { input_.halves != nullptr ? LoadHalves() : LoadNormed(); }

  // The whole warp calls this.
  YOKE_DEVICE void Store(const Piece& values, int piece, bool exists) const {
    if (shape_.floats >= 0 && exists) Shared<Piece>(shape_.floats)[piece] = values;
    if (shape_.codes >= 0) Quantise(values, piece, exists, Shared<StagedGroup>(shape_.codes));
  }

  // Comes between two barriers, after Load and before scale(). The last warps have the least to do.
  YOKE_DEVICE void FindScales() const {
    const int row = Threads() / kWarp - 1 - Warp();
    if (row >= (kMany ? vectors_ : 1) || input_.halves != nullptr) return;
    float sum = 0;
#pragma unroll 4
    for (int i = Lane(); i < shape_.groups; i += kWarp) sum += Squares()[row * shape_.groups + i];
    const float squares = SumLanes(sum);
    const Normed& normed = input_.normed;
    if (Lane() > 0) return;
    Scales()[row] = normed.divides ? InverseRms(squares, normed.rows.width, normed.epsilon) : 1;
  }

  // What dot products with a vector must be multiplied by.
  YOKE_DEVICE float scale(int vector) const {
    return input_.halves != nullptr ? 1 : Scales()[vector];
  }

  YOKE_DEVICE int vectors() const { return vectors_; }
  YOKE_DEVICE const float4* floats() const { return Shared<float4>(shape_.floats); }
  YOKE_DEVICE const StagedGroup* groups() const { return Shared<StagedGroup>(shape_.codes); }

 private:
  static YOKE_DEVICE int Threads() { return static_cast<int>(blockDim.x); }

  // Of each group.
  YOKE_DEVICE float* Squares() const { return Shared<float>(shape_.squares); }

  static YOKE_DEVICE float* Scales() {
    __shared__ float scales[kMostGemvInputs];
    return scales;
  }

  YOKE_DEVICE int RowPieces() const { return 4 * shape_.groups; }

  YOKE_DEVICE void LoadHalves() const {
    const int pieces = vectors_ * RowPieces();
    const auto read = [&](int piece) {
      return piece < pieces ? reinterpret_cast<const uint4*>(input_.halves)[first_piece_ + piece]
                            : uint4{};
    };
    uint4 next = read(threadIdx.x);
#pragma unroll 1
    for (int piece = threadIdx.x; piece - Lane() < pieces; piece += Threads()) {
      const uint4 bits = next;
      next = read(piece + Threads());
      Store({UnpackHalves(uint2{bits.x, bits.y}), UnpackHalves(uint2{bits.z, bits.w})}, piece,
            piece < pieces);
    }
  }

  YOKE_DEVICE void LoadNormed() {
    const int pieces = vectors_ * RowPieces();
    const auto read = [&](int piece) {
      return piece < pieces ? Piece::At(input_.normed.rows.data, first_piece_ + piece) : Piece{};
    };
    Piece next = read(threadIdx.x);
#pragma unroll 1
    for (int piece = threadIdx.x; piece - Lane() < pieces; piece += Threads()) {
      const float squares = next.Squares();
      const Piece values = next * weights_;
      if (piece - Lane() + Threads() < pieces) {
        next = read(piece + Threads());
        weights_ = ReadWeights(piece + Threads());
      }
      const float group_squares = SumLanes<4>(squares);
      Store(values, piece, piece < pieces);
      if (piece < pieces && piece % 4 == 0) Squares()[piece / 4] = group_squares;
    }
  }

  YOKE_DEVICE Piece ReadWeights(int piece) const {
    if (input_.normed.weights == nullptr) return {{1, 1, 1, 1}, {1, 1, 1, 1}};
    return Piece::At(input_.normed.weights,
                     kMany ? piece % RowPieces() : min(piece, RowPieces() - 1));
  }

  const GemvShape& shape_;
  const GemvInput& input_;
  const int vectors_;
  const int first_piece_;
  Piece weights_;
};

}  // namespace yoke::cuda
