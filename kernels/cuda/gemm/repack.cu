// A block reads a tile of whole 16-byte pieces into shared memory, which is the only way to fill
// the PCIe bus, and its threads then take the groups apart there.
#include <algorithm>

#include "common/base/arithmetic.h"
#include "kernels/cuda/gemm/planes.cuh"
#include "kernels/cuda/gemm/repack.h"

namespace yoke::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kThreadPieces = 5;
constexpr int kTilePieces = kThreads * kThreadPieces;
constexpr int kMostTileGroups = 512;
constexpr int kLaunchFetches = 64;
constexpr int kParts = 3;

// Consecutive groups of a matrix, cut into tiles.
struct Tiling {
  WeightType type;
  int64_t offset_bytes;  // In a slot.
  int64_t matrix_groups;
  int64_t first_group;
  int groups, tile_groups;
  int pieces, tile_pieces;
  int tiles;
};

Tiling TilingOf(WeightType type, int matrix_rows, int columns, int first_row, int rows) {
  const int row_groups = columns / kGroupWeights;
  const auto pieces = [&](int groups) {
    return static_cast<int>(DivideUp(WeightBytes(type, int64_t{groups} * kGroupWeights), 16));
  };
  int tile_groups = kMostTileGroups;
  while (pieces(tile_groups) > kTilePieces) tile_groups /= 2;
  return {.type = type,
          .matrix_groups = int64_t{matrix_rows} * row_groups,
          .first_group = int64_t{first_row} * row_groups,
          .groups = rows * row_groups,
          .tile_groups = tile_groups,
          .pieces = pieces(rows * row_groups),
          .tile_pieces = pieces(tile_groups),
          .tiles = DivideUp(rows * row_groups, tile_groups)};
}

// The counterpart of LoadRecord.
template <int kBytes>
YOKE_DEVICE void StoreRecord(const uint8_t* array, int index, const uint32_t* words) {
  uint8_t* record = const_cast<uint8_t*>(array) + index * kBytes;
  constexpr int kPiece = std::min(kBytes & -kBytes, 16);
#pragma unroll
  for (int at = 0; at < kBytes; at += kPiece) {
    const uint32_t* word = words + at / 4;
    if constexpr (kPiece == 16) {
      *reinterpret_cast<uint4*>(record + at) = {word[0], word[1], word[2], word[3]};
    } else if constexpr (kPiece == 8) {
      *reinterpret_cast<uint2*>(record + at) = {word[0], word[1]};
    } else if constexpr (kPiece == 4) {
      *reinterpret_cast<uint32_t*>(record + at) = *word;
    } else if constexpr (kPiece == 2) {
      *reinterpret_cast<uint16_t*>(record + at) = static_cast<uint16_t>(*word >> at % 4 * 8);
    } else {
      record[at] = static_cast<uint8_t>(*word);
    }
  }
}

template <typename Format>
YOKE_DEVICE void StoreGroup(const uint8_t* blocks, int index, const Planes& planes) {
  constexpr int kBlockBytes = formats::kBlockBytes<Format>;
  const int block = index / kBlockGroups<Format>;
  const int group = index % kBlockGroups<Format>;
  const auto* bytes = static_cast<const uint8_t*>(__builtin_assume_aligned(
      blocks + block * kBlockBytes, kBlockBytes % 16 == 0 ? 16 : kBlockBytes & -kBlockBytes));
  const auto bits = Format::ReadGroup(bytes, group);
  StoreRecord<Format::Group::kWords * 4>(planes.words, index, bits.words);
  if constexpr (Format::Group::kSideBytes > 0) {
    StoreRecord<Format::Group::kSideBytes>(planes.sides, index, &bits.side);
  }
  if constexpr (Format::Head::kBytes > 0) {
    if (group != 0) return;
    StoreRecord<Format::Head::kBytes>(planes.heads, block, Format::ReadHead(bytes).words);
  }
}

// Not inlined, so that the formats are compiled once for all kernels.
__device__ __noinline__ void RepackTile(const Tiling& tiling, int tile, const Fetch fetch) {
  __shared__ uint4 staged[kTilePieces];
  const int first_piece = tile * tiling.tile_pieces;
  const int pieces = min(tiling.tile_pieces, tiling.pieces - first_piece);
  const auto* source = reinterpret_cast<const uint4*>(fetch.from + tiling.offset_bytes);
  uint4 own[kThreadPieces];
#pragma unroll
  for (int i = 0; i < kThreadPieces; ++i) {
    const int piece = i * kThreads + threadIdx.x;
    // The host may have changed these bytes since they were last read.
    own[i] = piece < pieces ? __ldcv(source + first_piece + piece) : uint4{};
  }
  PacedReads reads;
  reads.Add(threadIdx.x, kThreads, {{source + first_piece, pieces * int{sizeof(uint4)}}});
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kThreadPieces; ++i) staged[i * kThreads + threadIdx.x] = own[i];
  __syncthreads();

  const int groups = min(tiling.tile_groups, tiling.groups - tile * tiling.tile_groups);
  formats::WithFormat(tiling.type, [&]<typename Format>(Format) {
    const Planes planes =
        Planes::Of(fetch.to + tiling.offset_bytes, kPlaneWidths<Format>, tiling.matrix_groups)
            .Skip(kPlaneWidths<Format>, tiling.first_group + tile * tiling.tile_groups);
#pragma unroll 1
    for (int i = threadIdx.x; i < (IsFloat(Format::kType) ? pieces : groups); i += kThreads) {
      if constexpr (IsFloat(Format::kType)) {
        StoreRecord<16>(planes.words, i, &staged[i].x);  // Floats are one plane already.
      } else {
        StoreGroup<Format>(reinterpret_cast<const uint8_t*>(staged), i, planes);
      }
    }
  });
}

struct RepackArgs {
  Tiling parts[kParts];
  int tiles;  // Of all parts.
  // If null, the list is the one in the arguments.
  const int* listed_count;
  const Fetch* listed;
  int count;
  Fetch fetches[kLaunchFetches];
};

__global__ void __launch_bounds__(kThreads, 4) Repack(const __grid_constant__ RepackArgs args) {
  AwaitPrevious();
  AllowNext();
  const int count = args.listed != nullptr ? *args.listed_count : args.count;
  for (int i = blockIdx.x; i < count * args.tiles; i += gridDim.x) {
    int tile = i % args.tiles;
    int part = 0;
    while (tile >= args.parts[part].tiles) tile -= args.parts[part++].tiles;
    const int number = i / args.tiles;
    RepackTile(args.parts[part], tile,
               args.listed != nullptr ? args.listed[number] : args.fetches[number]);
  }
}

RepackArgs ArgsForExperts(const Experts& shape, int hidden) {
  RepackArgs args = {};
  for (int i = 0; const ExpertPart& part : {shape.gate, shape.up, shape.down}) {
    const auto [rows, columns] =
        i < 2 ? std::pair(shape.width, hidden) : std::pair(hidden, shape.width);
    args.parts[i] = TilingOf(part.type, rows, columns, 0, rows);
    args.parts[i].offset_bytes = part.offset_bytes;
    args.tiles += args.parts[i++].tiles;
  }
  return args;
}

void Launch(Launcher& launcher, int blocks, const RepackArgs& args) {
  launcher.Launch(Repack, {dim3(blocks), kThreads, 0, Cache::kSmallest}, args);
}

// Under PDL, kernels read weights before they wait for the previous kernel, so none may overlap
// this.
void LaunchAlone(Launcher& launcher, const RepackArgs& args) {
  Launch(launcher, std::min(args.count * args.tiles, 8 * launcher.traits().multiprocessors), args);
  launcher.ForbidOverlap();
}

}  // namespace

void RepackRows(Launcher& launcher, const void* blocks, const Matrix& matrix, int first_row,
                int rows) {
  const Tiling tiling = TilingOf(matrix.type, matrix.rows, matrix.columns, first_row, rows);
  const Fetch fetch = {static_cast<const std::byte*>(blocks), const_cast<std::byte*>(matrix.data)};
  LaunchAlone(launcher, {.parts = {tiling}, .tiles = tiling.tiles, .count = 1, .fetches = {fetch}});
}

void FetchExperts(Launcher& launcher, std::span<const Fetch> fetches, const Experts& shape,
                  int hidden) {
  RepackArgs args = ArgsForExperts(shape, hidden);
  for (; !fetches.empty(); fetches = fetches.subspan(args.count)) {
    args.count = std::min(static_cast<int>(fetches.size()), kLaunchFetches);
    std::copy_n(fetches.begin(), args.count, args.fetches);
    LaunchAlone(launcher, args);
  }
}

void FetchListedExperts(Launcher& launcher, int blocks, const int* count, const Fetch* fetches,
                        const Experts& shape, int hidden) {
  RepackArgs args = ArgsForExperts(shape, hidden);
  args.listed_count = count;
  args.listed = fetches;
  Launch(launcher, blocks, args);
}

PlaneWidths PlaneWidthsOf(WeightType type) {
  return formats::WithFormat(type, []<typename Format>(Format) { return kPlaneWidths<Format>; });
}

}  // namespace yoke::cuda
