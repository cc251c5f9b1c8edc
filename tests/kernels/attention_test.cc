// FusedAttention, whose operand is read back through a GEMM.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

constexpr int kSlots = 20;

struct Shape {
  int heads, kv_heads, head_dim, group_size;
  int first_in_group = 0;
  RopePairs pairs = RopePairs::kHalves;
  bool norms = true;
  WeightType output = WeightType::kF32;  // F32 stands for the identity.
  KvType kv_type = KvType::kF16;
};

// The next `rows` positions of a slot.
struct Piece {
  int slot;
  int rows;
};

// Sequences that grow step by step, on the device and in the reference alike.
class Sequences {
 public:
  Sequences(Device& device, Random& random, double rounding, const Shape& shape, int context)
      : device_(device), random_(random), rounding_(rounding), shape_(shape), reference_(kSlots) {
    const int width = shape.head_dim;
    query_norm_ = RandomNormal(random, width, 1, 0.2F);
    key_norm_ = RandomNormal(random, width, 1, 0.2F);
    for (int i = 0; i < width / 2; ++i) {
      frequencies_.push_back(static_cast<float>(std::pow(10000.0, -2.0 * i / width)));
    }
    // Scores spread widely enough that a few positions stand out, as in a trained model.
    host_ = {shape.heads,
             shape.kv_heads,
             width,
             shape.group_size,
             shape.first_in_group,
             2 / std::sqrt(static_cast<float>(width)),
             shape.norms ? query_norm_.data() : nullptr,
             shape.norms ? key_norm_.data() : nullptr,
             kEpsilon,
             frequencies_.data(),
             shape.pairs};
    attention_ = host_;
    attention_.frequencies = device.Upload(frequencies_);
    if (shape.norms) {
      attention_.query_norm = device.Upload(query_norm_);
      attention_.key_norm = device.Upload(key_norm_);
    }
    AllocatePages(DivideUp(context, kPageTokens));
    output_ = shape.output == WeightType::kF32
                  ? IdentityWeights(shape.heads * width)
                  : RandomWeights(random, shape.output, 64, shape.heads * width);
    output_matrix_ = device.Load(output_);
  }

  // Checks one batch. A decode row's slot may be -1, for padding.
  void Step(const std::vector<int>& decodes, const std::vector<Piece>& prefills = {},
            bool verifies = false) {
    std::vector<RowPlace> places;
    std::string name;
    for (const int slot : decodes) {
      places.push_back({slot, slot < 0 ? 0 : reference_[slot].length()});
      name += absl::StrFormat(" %d", slot < 0 ? -1 : places.back().position);
    }
    for (const auto [slot, rows] : prefills) {
      const int first = reference_[slot].length();
      for (int i = 0; i < rows; ++i) places.push_back({slot, first + i});
      name += absl::StrFormat(" %d-%d", first, first + rows - 1);
    }
    const int rows = static_cast<int>(places.size());
    Table expected(rows);
    const Operand result =
        Attend(places, static_cast<int>(decodes.size()), shape_.heads, &expected, verifies);
    const Rows out = device_.FilledRows(rows, output_.rows, NAN);
    device_->Gemm(rows, result, output_matrix_, {out, false, 1});
    EXPECT_TABLE(
        device_.Download(out, rows), out.width, Projected(expected),
        absl::StrFormat("%d+%d heads of %d, groups of %d from %d, pairs %d, norms %d, into "
                        "%s, positions%s",
                        shape_.heads, shape_.kv_heads, shape_.head_dim, shape_.group_size,
                        shape_.first_in_group, static_cast<int>(shape_.pairs), shape_.norms,
                        FormatOf(shape_.output).name, name));
  }

  // Lengthens a sequence cheaply, with one query for each KV head and no check.
  void Fill(int slot, int length) {
    while (reference_[slot].length() < length) {
      std::vector<RowPlace> places;
      for (int at = reference_[slot].length(); at < length && places.size() < 300; ++at) {
        places.push_back({slot, at});
      }
      Attend(places, 0, shape_.kv_heads, nullptr);
    }
  }

  // Call it first. Such a batch is captured at start, when free pages may hold cached experts.
  void CheckVerifyBatchOfPadding() {
    Attend(std::vector<RowPlace>(4), 4, shape_.heads, nullptr, true);
    const int64_t words = pages_ * kv_.page_stride_bytes / 8;
    EXPECT_EQ(device_.Download(reinterpret_cast<uint64_t*>(kv_.base - kGapBytes), words),
              std::vector<uint64_t>(words));
  }

  // Starts a new sequence on the same pages.
  void Restart(int slot) { reference_[slot] = {}; }

  // A page's room for other layers must stay as it was.
  void CheckOtherLayers() {
    for (int page = 0; page < pages_; page += 7) {
      const std::vector<uint64_t> gap = device_.Download(
          reinterpret_cast<uint64_t*>(kv_.base + page * kv_.page_stride_bytes - kGapBytes),
          kGapBytes / 8);
      EXPECT_EQ(gap, std::vector<uint64_t>(kGapBytes / 8)) << "before page " << page;
    }
  }

 private:
  static constexpr int64_t kGapBytes = 512;

  void AllocatePages(int slot_pages) {
    pages_ = kSlots * slot_pages;
    std::vector<int32_t> table(pages_);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, random_);
    const int64_t stride =
        kGapBytes + 2 * KvBytes(shape_.kv_type, kPageTokens, shape_.head_dim) * shape_.kv_heads;
    kv_ = {device_.Allocate(pages_ * stride) + kGapBytes,
           stride,
           device_.Upload(table),
           slot_pages,
           false,
           shape_.kv_type};
  }

  Operand Attend(const std::vector<RowPlace>& places, int decode_rows, int heads, Table* expected,
                 bool verifies = false) {
    Attention host = host_;
    Attention attention = attention_;
    if (heads != shape_.heads) {
      host.heads = attention.heads = heads;
      attention.group_size = 1;
      attention.first_in_group = 0;
    }
    const int width = (heads + 2 * shape_.kv_heads) * shape_.head_dim;
    std::vector<float> qkv = RandomNormal(random_, std::ssize(places) * width);
    for (size_t row = 0; row < places.size(); ++row) {
      const std::span own(&qkv[row * width], width);
      if (places[row].slot < 0) {
        std::ranges::fill(own, NAN);
        continue;
      }
      ReferenceSequence& sequence = reference_[places[row].slot];
      sequence.Append(host, own, shape_.kv_type);
      if (expected != nullptr) (*expected)[row] = sequence.Attend(host, own);
    }
    Batch batch = device_.MakeBatch(places, decode_rows);
    if (verifies) {
      batch = {.rows = batch.rows,
               .places = batch.places,
               .verify_checkpoints = device_.Upload(std::vector<int32_t>(batch.rows, -1))};
    }
    return device_->FusedAttention(batch, {device_.Upload(qkv), width}, attention, kv_);
  }

  Table Projected(Table results) const {
    if (shape_.output != WeightType::kF32) return Multiply(output_, results, rounding_);
    for (Row& row : results) {
      for (Estimate& x : row) x.variance += x.value * x.value * rounding_ * rounding_;
    }
    return results;
  }

  Device& device_;
  Random& random_;
  double rounding_;
  Shape shape_;
  std::vector<float> query_norm_, key_norm_, frequencies_;
  Attention host_, attention_;
  KvLayer kv_;
  int pages_ = 0;
  Weights output_;
  Matrix output_matrix_;
  std::vector<ReferenceSequence> reference_;
};

void CheckShortContexts(Device& device, Random& random, double rounding, const Shape& shape) {
  Sequences sequences(device, random, rounding, shape, 256);
  sequences.Step({0});
  sequences.Step({}, {{1, 63}});
  sequences.Step({1, 0});         // The last position of a page.
  sequences.Step({0, -1, 1, 2});  // The first of the next.
  sequences.Step({0}, {{1, 3}});  // A short run from inside a page.
  sequences.Step({2, -1, 0}, {{1, 70}, {3, 1}, {4, 18}});
  sequences.Step({4, 3, 2, 1, 0});
  sequences.Step({0, 1, 2, 3, 4, 5, 6, 7, -1, 9, 10, 11, 12, 13, 14, 15, 16});
  sequences.Restart(1);  // Its pages now hold stale keys and values.
  sequences.Step({}, {{1, 5}});
  sequences.Step({1});
  sequences.CheckOtherLayers();
  device.Release();
}

TEST_P(OpsTest, AttendsWithEveryGroupSize) {
  for (const Shape& shape :
       {Shape{2, 2, 64, 1}, Shape{3, 3, 128, 1}, Shape{9, 3, 64, 3}, Shape{4, 2, 128, 2},
        Shape{8, 1, 128, 8}, Shape{16, 2, 64, 8}, Shape{20, 1, 64, 20}}) {
    CheckShortContexts(device(), random(), rounding(), shape);
  }
}

TEST_P(OpsTest, AttendsInVerifyBatchesWhosePaddingWritesNothing) {
  Sequences sequences(device(), random(), rounding(), {4, 2, 64, 2}, 256);
  sequences.CheckVerifyBatchOfPadding();
  sequences.Step({}, {{1, 61}});
  sequences.Step({}, {{1, 8}}, true);  // Into the next page.
  sequences.Step({1});
}

TEST_P(OpsTest, AttendsWithShardsThatCutGroups) {
  for (const Shape& shape : {Shape{4, 2, 64, 3, 2}, Shape{5, 2, 64, 3, 0}, Shape{5, 3, 128, 3, 2},
                             Shape{3, 1, 128, 8, 4}, Shape{7, 2, 64, 20, 17}}) {
    CheckShortContexts(device(), random(), rounding(), shape);
  }
}

TEST_P(OpsTest, AttendsWithEitherPairingAndWithoutNorms) {
  for (const int width : kHeadDims) {
    CheckShortContexts(device(), random(), rounding(),
                       {2, 1, width, 2, 0, RopePairs::kAdjacent, true});
    CheckShortContexts(device(), random(), rounding(),
                       {2, 1, width, 2, 0, RopePairs::kAdjacent, false});
    CheckShortContexts(device(), random(), rounding(),
                       {2, 1, width, 2, 0, RopePairs::kHalves, false});
  }
}

TEST_P(OpsTest, AttendsIntoQuantisedGemms) {
  CheckShortContexts(device(), random(), rounding(),
                     {32, 4, 128, 8, 0, RopePairs::kHalves, true, WeightType::kQ4_K});
  CheckShortContexts(device(), random(), rounding(),
                     {9, 3, 64, 3, 0, RopePairs::kAdjacent, false, WeightType::kQ8_0});
}

TEST_P(OpsTest, AttendsToKeysAndValuesIn8Bits) {
  for (Shape shape : {Shape{9, 3, 64, 3}, Shape{16, 2, 128, 8}}) {
    shape.kv_type = KvType::kInt8;
    CheckShortContexts(device(), random(), rounding(), shape);
    Sequences sequences(device(), random(), rounding(), shape, 1250);
    sequences.Fill(0, 1000);
    sequences.Step({0});
    sequences.Step({1}, {{0, 20}});
    sequences.Step({}, {{1, 3}, {0, 180}, {2, 9}});  // Long enough for CUDA to widen its pages.
  }
}

TEST_P(OpsTest, AttendsToShortChunksAfterUnlikeContexts) {
  for (const Shape& shape : {Shape{16, 2, 128, 8}, Shape{5, 2, 64, 3}}) {
    Sequences sequences(device(), random(), rounding(), shape, 1100);
    sequences.Fill(0, 1020);
    sequences.Fill(1, 62);
    sequences.Step({}, {{1, 4}, {0, 8}, {2, 2}});  // Both cross into a new page.
    sequences.Step({2}, {{0, 33}});
    device().Release();
  }
}

TEST_P(OpsTest, AttendsToALongChunk) {
  Sequences sequences(device(), random(), rounding(), {4, 1, 128, 4}, 640);
  sequences.Step({}, {{0, 300}});
  sequences.Step({1}, {{0, 257}});
}

TEST_P(OpsTest, AttendsToLongContexts) {
  const int longest = is_slow() ? 600 : 5000;
  for (const Shape& shape : {Shape{16, 2, 128, 8}, Shape{3, 1, 64, 3}}) {
    Sequences sequences(device(), random(), rounding(), shape, longest + 100);
    sequences.Fill(0, longest);
    sequences.Fill(1, is_slow() ? 255 : 1023);
    sequences.Fill(2, 130);
    sequences.Step({0});
    sequences.Step({1, 0});
    sequences.Step({3, 1, -1, 0, 2});
    sequences.Step({4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 3, 2, 1, 0});
    sequences.Step({1}, {{0, 2}});
    sequences.Step({2}, {{0, 20}, {1, 70}});
    device().Release();
  }
}

}  // namespace
}  // namespace yoke::testing
