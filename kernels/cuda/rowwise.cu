#include "common/base/arithmetic.h"
#include "kernels/cuda/primitives.cuh"
#include "kernels/cuda/rowwise.h"
#include "kernels/rowwise/row_op.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = rowwise::kBlockLanes;

template <int kLanes>
struct Team {
  template <class Visit>
  static YOKE_DEVICE void Each(int count, Visit visit) {
#pragma unroll 2
    for (int i = threadIdx.x % kLanes; i < count; i += kLanes) visit(i);
  }

  // With few rows, an op's time is that of its reads, one after another.
  template <class Read, class Write>
  static YOKE_DEVICE void Map(int count, Read read, Write write) {
    constexpr int kBatch = kLanes == kWarp ? 4 : 10;
#pragma unroll 1
    for (int first = threadIdx.x % kLanes; first < count; first += kBatch * kLanes) {
      decltype(read(0)) values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        values[i] = read(first + i * kLanes < count ? first + i * kLanes : first);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kLanes < count) write(first + i * kLanes, values[i]);
      }
    }
  }

  template <class Term>
  static YOKE_DEVICE float Sum(int count, Term term) {
    float sum = 0;
    Map(count, term, [&](int /*index*/, float value) { sum += value; });
    return Reduce(sum, Add());
  }

  template <class Term>
  static YOKE_DEVICE uint64_t Max(int count, Term term) {
    unsigned long long largest = 0;
    Each(count, [&](int i) { largest = max(largest, static_cast<unsigned long long>(term(i))); });
    return Reduce(largest, Larger());
  }

  template <class Visit>
  static YOKE_DEVICE void Once(Visit visit) {
    if (threadIdx.x % kLanes == 0) visit();
  }

  static YOKE_DEVICE void Sync() { kLanes == kWarp ? __syncwarp() : __syncthreads(); }

  static YOKE_DEVICE void Store(const Operand& operand, int64_t index, float value) {
    static_cast<half*>(operand.data)[index] = __float2half(Saturate(value));
  }
  static YOKE_DEVICE float Load(const Operand& operand, int64_t index) {
    return __half2float(static_cast<const half*>(operand.data)[index]);
  }

  template <class T, class Combine>
  static YOKE_DEVICE T Reduce(T value, Combine combine) {
    if constexpr (kLanes == kWarp) {
      return ReduceLanes(value, combine);
    } else {
      return ReduceBlock(value, combine);
    }
  }
};

template <class Op>
struct ApplyArgs {
  Op op;
  int rows;
  int parts;
  const RowPlace* places;
};

template <class Op>
__global__ void __launch_bounds__(kThreads) ApplyOp(const __grid_constant__ ApplyArgs<Op> args) {
  FetchArguments(args);
  const int task = blockIdx.x * (kThreads / Op::kLanes) + threadIdx.x / Op::kLanes;
  const int row = task / args.parts;
  AwaitPrevious();
  AllowNext();
  if (row < args.rows)
    args.op(Team<Op::kLanes>(), {row, args.rows, args.places}, task % args.parts);
}

}  // namespace

void Apply(Launcher& launcher, const Batch& batch, const RowOp& op) {
  std::visit(
      [&]<class Op>(const Op& each) {
        const int blocks = DivideUp(batch.rows * each.parts(), kThreads / Op::kLanes);
        launcher.Launch(ApplyOp<Op>, {dim3(blocks), kThreads, 0, Cache::kSmallest},
                        {each, batch.rows, each.parts(), batch.places});
      },
      op.op);
}

}  // namespace yoke::cuda
