// Walks through a quantised matrix with an unpacker. Compiled once for each instruction set, as
// part of quantised_inl.h.
#pragma once

#include "kernels/cpu/gemm/unpackers_inl.h"

namespace yoke::cpu::YOKE_TARGET {
namespace {

template <class Format>
constexpr bool kPrepares = !std::is_empty_v<typename Format::Prepared>;

// This lies outside SpanReader, so that the reader's own fields can stay in registers.
template <class Format>
struct ReaderScratch {
  // Spans are prepared several at a time, since loads from stores still in flight are slow.
  typename Format::Prepared prepared[8];
  uint8_t padded[Format::kBytes];
};

// Reads spans in any order, but fastest in that of their addresses. A row's last span may run on
// into the next row, whose weights then meet zeros; only at the end of the matrix must it be copied
// and padded.
template <class Format>
class SpanReader {
 public:
  HWY_INLINE SpanReader(const HostMatrix& matrix, ReaderScratch<Format>& scratch)
      : data_(reinterpret_cast<const uint8_t*>(matrix.data)),
        row_bytes_(matrix.row_stride_bytes),
        end_(data_ + (matrix.rows - 1) * row_bytes_ + WeightBytes(Format::kType, matrix.columns)),
        scratch_(scratch),
        prepared_(scratch.prepared) {}

  HWY_INLINE void Seek(int row, ptrdiff_t span) {
    bytes_ = data_ + row * row_bytes_ + span * Format::kBytes;
    PrefetchAhead<Format::kBytes>(bytes_);
    if constexpr (kPrepares<Format>) Prepare();
    if (Format::kBlock == Format::kBytes || HWY_LIKELY(end_ - bytes_ >= Format::kBytes)) return;
    memset(scratch_.padded, 0, Format::kBytes);
    memcpy(scratch_.padded, bytes_, end_ - bytes_);
    bytes_ = scratch_.padded;
  }

  // One vector's worth of the span of the last Seek.
  HWY_INLINE Weights Unpack(int part) const {
    if constexpr (kPrepares<Format>) {
      return Format::Unpack(bytes_, *prepared_, part);
    } else {
      return Format::Unpack(bytes_, part);
    }
  }

 private:
  HWY_INLINE void Prepare() {
    static_assert(Format::kBlock == Format::kBytes, "only whole spans can be prepared");
    ++prepared_;
    if (HWY_UNLIKELY(bytes_ != next_ || prepared_ == std::end(scratch_.prepared))) {
      const uint8_t* span = bytes_;
      prepared_ = scratch_.prepared;
      do {
        Format::Prepare(span, *prepared_++);
        span += Format::kBytes;
      } while (end_ - span >= Format::kBytes && prepared_ != std::end(scratch_.prepared));
      prepared_ = scratch_.prepared;
    }
    next_ = bytes_ + Format::kBytes;
  }

  const uint8_t* data_;
  int64_t row_bytes_;
  const uint8_t* end_;
  ReaderScratch<Format>& scratch_;
  typename Format::Prepared* prepared_;
  const uint8_t* bytes_ = nullptr;
  const uint8_t* next_ = nullptr;
};

}  // namespace
}  // namespace yoke::cpu::YOKE_TARGET
