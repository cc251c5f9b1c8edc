// GEMM of float weights and float32 activations. kernels.cc includes this once for each instruction
// set.

namespace yoke::cpu::HWY_NAMESPACE {
namespace {

// As many input rows as leave a register for each accumulator, each input and one weight.
constexpr int kTileRows = kLanes == 16 ? 6 : 3;

template <class T>
using TileRows = const T* [kTileOutputs];

// Each accumulator is one vector, summed along the row, whatever the tile's shape.
template <int kRows, bool kPrefetch, class T>
HWY_INLINE void MultiplyTile(const GemmTask& task, const TileRows<T>& weights, int first_row,
                             int first_output) {
  const ptrdiff_t columns = task.matrix.columns;
  const float* inputs[kRows];
  Floats totals[kRows][kTileOutputs];
  YOKE_CPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    inputs[row] = static_cast<const float*>(task.inputs[first_row + row]);
    YOKE_CPU_UNROLL
    for (Floats& total : totals[row]) total = hn::Zero(kFloats);
  }
  for (ptrdiff_t column = 0; column < columns; column += kLanes) {
    if constexpr (kPrefetch) {
      // The next tile follows this one, and is fetched in order at the pace of the reads.
      YOKE_CPU_UNROLL
      for (size_t ahead = 0; ahead < kLanes * kTileOutputs; ahead += 64 / sizeof(T)) {
        __builtin_prefetch(weights[0] + (columns + column) * kTileOutputs + ahead);
      }
    }
    YOKE_CPU_UNROLL
    for (int output = 0; output < kTileOutputs; ++output) {
      const Floats w = LoadFloats(weights[output] + column);
      YOKE_CPU_UNROLL
      for (int row = 0; row < kRows; ++row) {
        totals[row][output] = hn::MulAdd(w, LoadFloats(inputs[row] + column), totals[row][output]);
      }
    }
  }
  YOKE_CPU_UNROLL
  for (int row = 0; row < kRows; ++row) {
    YOKE_CPU_UNROLL
    for (int output = 0; output < kTileOutputs; ++output) {
      task.results[first_row + row][first_output + output] = SumLanes(totals[row][output]);
    }
  }
}

// Multiplies the rows from `first_row` on, `kRows` at a time and then fewer.
template <int kRows, bool kPrefetch, class T>
void MultiplyRows(const GemmTask& task, const TileRows<T>& weights, int first_row,
                  int first_output) {
  for (; first_row + kRows <= task.rows; first_row += kRows) {
    MultiplyTile<kRows, kPrefetch>(task, weights, first_row, first_output);
  }
  if constexpr (kRows > 1) {
    if (first_row == task.rows) return;
    MultiplyRows<kRows - 1, kPrefetch>(task, weights, first_row, first_output);
  }
}

template <class T>
void WidenRow(const T* weights, ptrdiff_t columns, float* out) {
  for (ptrdiff_t column = 0; column < columns; column += kLanes) {
    __builtin_prefetch(weights + kTileOutputs * columns + column, 0, 2);
    hn::StoreU(LoadFloats(weights + column), kFloats, out + column);
  }
}

template <class T>
void MultiplyMatrix(const GemmTask& task) {
  const ptrdiff_t columns = task.matrix.columns;
  const ptrdiff_t stride = task.matrix.row_stride_bytes / ptrdiff_t{sizeof(T)};
  const T* matrix = reinterpret_cast<const T*>(task.matrix.data) + task.first_output * stride;
  for (int first = 0; first < task.outputs; first += kTileOutputs) {
    TileRows<T> weights;
    for (int i = 0; i < kTileOutputs; ++i) {
      weights[i] = matrix + std::min(first + i, task.outputs - 1) * stride;
    }
    if (task.rows <= 3) {
      MultiplyRows<3, true>(task, weights, 0, first);
      continue;
    }
    TileRows<float> widened;
    for (int i = 0; i < kTileOutputs; ++i) {
      float* row = static_cast<float*>(task.weight_tile) + i * columns;
      WidenRow(weights[i], columns, row);
      widened[i] = row;
    }
    MultiplyRows<kTileRows, false>(task, widened, 0, first);
  }
}

void MultiplyFloats(const GemmTask& task) {
  if (task.matrix.type == WeightType::kBF16) return MultiplyMatrix<hwy::bfloat16_t>(task);
  if (task.matrix.type == WeightType::kF16) return MultiplyMatrix<hwy::float16_t>(task);
  if (task.matrix.type == WeightType::kF8_E4M3) return MultiplyMatrix<int8_t>(task);
  MultiplyMatrix<float>(task);
}

}  // namespace
}  // namespace yoke::cpu::HWY_NAMESPACE
