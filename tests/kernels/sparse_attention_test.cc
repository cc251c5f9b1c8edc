// Select and SparseAttention, at the widths of real models.
//
// All inputs are multiples of 1/32, and each group holds the largest 8-bit code. So they are stored
// exactly in either type, scores are exact, and only the weights of the values are rounded.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "kernels/rowwise/row_op.h"
#include "tests/kernels/ops_fixture.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#include "tests/stand_in_card/stand_in_card.h"
#endif

namespace yoke::testing {
namespace {

constexpr int kSlots = 4;
constexpr int kContext = 1408;
constexpr float kLargest = 127.0F / 32;

constexpr OpLimits kLimits = {.rows = 320,
                              .sampled_rows = 16,
                              .head_dim = 512,
                              .sparse_heads = 64,
                              .indexer_keys = kContext / 4,
                              .indexer_top_k = 100};

struct Shape {
  int heads, kv_heads, width, group_size;
  int first_in_group = 0;
  int ratio = 1;   // Of the entries; 0 for none.
  int window = 0;  // With one, keys are values, and heads have sinks.
  bool keys_are_values = window > 0;
  int index_heads = 0;
  int index_width = 128;
  int chosen = 0;
  int candidates = 0;  // Blocks of the index's keys, which its first head chooses.
  KvType type = KvType::kF16;
};

using Vector = std::span<const float>;

double Dot(Vector a, Vector b) { return std::inner_product(a.begin(), a.end(), b.begin(), 0.0); }

// A row has queries, the index's queries, keys, values, the index's key, and the index's weights.
class Sequences {
 public:
  Sequences(Device& device, Random& random, const Shape& shape)
      : device_(device), random_(random), shape_(shape), rows_(kSlots) {
    constexpr int kPages = kContext / kPageTokens;
    std::vector<int32_t> table(size_t{kSlots} * kPages);
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, random);
    KvEntries entries = {{.type = shape.type}, shape.width, std::max(shape.ratio, 1)};
    index_keys_ = {entries.kv, shape.index_width, kIndexRatio};
    const int64_t entry_bytes = 2 * entries.table_bytes() * shape.kv_heads;
    const int64_t page_bytes = entry_bytes + index_keys_.table_bytes();
    index_keys_.kv = {device.Allocate(std::ssize(table) * page_bytes),
                      page_bytes,
                      device.Upload(table),
                      kPages,
                      false,
                      shape.type};
    if (shape.ratio > 0) entries.kv = index_keys_.kv;
    index_keys_.kv.base += entry_bytes;
    sinks_ = RandomNormal(random, shape.heads, 2, 2);
    const int64_t ring_bytes = int64_t{4} * shape.window * shape.width;
    attention_ = {
        .query_stride = shape.width,
        .heads = shape.heads,
        .kv_heads = shape.kv_heads,
        .group_size = shape.group_size,
        .first_in_group = shape.first_in_group,
        .scale = 1 / std::sqrt(static_cast<float>(shape.width)),
        .sinks = shape.window > 0 ? device.Upload(sinks_) : nullptr,
        .entries = entries,
        .keys_are_values = shape.keys_are_values,
        .window = {
            {}, shape.width, shape.window, {device.Allocate(kSlots * ring_bytes), ring_bytes}}};
  }

  // Runs the next rows of some slots, and checks about one in `sparseness` of them.
  void Step(const std::vector<int>& decodes, const std::vector<std::pair<int, int>>& prefills = {},
            int sparseness = 1) {
    std::vector<RowPlace> places;
    std::vector<float> values;
    const auto add = [&](int slot) {
      const std::vector<float> row = RandomRow();
      values.insert(values.end(), row.begin(), row.end());
      places.push_back({slot, slot < 0 ? 0 : static_cast<int>(rows_[slot].size())});
      if (slot >= 0) rows_[slot].push_back(row);
    };
    std::ranges::for_each(decodes, add);
    for (const auto& [slot, count] : prefills) std::ranges::for_each(std::vector(count, slot), add);
    const Batch batch = device_.MakeBatch(places, static_cast<int>(decodes.size()));
    const Rows rows = {device_.Upload(values), row_width_};
    Run(batch, rows);
    const std::vector<float> actual = device_.Download(rows, batch.rows);
    for (int row = batch.rows - 1; row >= 0; row -= sparseness) {
      if (places[row].slot >= 0) Check(places[row], &actual[size_t{1} * row * row_width_]);
    }
  }

 private:
  static constexpr int kIndexRatio = 4;
  static constexpr int kCandidateBlock = 3;

  std::vector<float> RandomRow() {
    std::vector<float> row = RandomNormal(random_, row_width_);
    for (float& value : row) value = std::clamp(std::round(32 * value) / 32, -kLargest, kLargest);
    for (int first = keys_; first < weights_; first += kKvGroupValues) {
      row[first + random_() % kKvGroupValues] = random_() % 2 == 0 ? kLargest : -kLargest;
    }
    for (int i = weights_; i < row_width_; ++i) row[i] = shape_.window > 0 ? std::round(row[i]) : 1;
    return row;
  }

  void Run(const Batch& batch, Rows rows) {
    SparseAttentionProblem attention = attention_;
    attention.queries = rows;
    attention.window.rows = ColumnsOf(rows, keys_);
    rowwise::PrepareHeads store;
    store.Add({.heads = {ColumnsOf(rows, keys_), 2 * shape_.kv_heads, shape_.width},
               .entries = attention.entries});
    store.Add(
        {.heads = {ColumnsOf(rows, index_key_), 1, shape_.index_width}, .entries = index_keys_});
    device_->Apply(batch, store);
    if (shape_.chosen > 0) {
      IndexerProblem indexer = {ColumnsOf(rows, index_queries_), shape_.index_heads,
                                shape_.window > 0 ? ColumnsOf(rows, weights_) : Rows(), index_keys_,
                                shape_.chosen};
      if (shape_.candidates > 0) {
        const TopKIndices blocks = device_->IndexerTopK(batch, {indexer.queries,
                                                                1,
                                                                indexer.weights,
                                                                index_keys_,
                                                                shape_.candidates,
                                                                {},
                                                                kCandidateBlock});
        const Rows kept = device_.FilledRows(batch.rows, blocks.count + 1, 0);
        device_->Apply(batch, rowwise::CopyIndices{blocks.keys, blocks.count, kept});
        indexer.candidates = {reinterpret_cast<int32_t*>(kept.data), blocks.count, blocks.ratio,
                              kept.width};
      }
      attention.selection = device_->IndexerTopK(batch, indexer);
    }
    device_->SparseAttention(batch, attention);
    if (shape_.window > 0) device_->Apply(batch, rowwise::SaveHistory{attention.window});
  }

  Vector At(int slot, int position, int first, int width) const {
    return Vector(rows_[slot][position]).subspan(first, width);
  }

  // The negated score of each of the index's keys by its first `heads`, and the key's number.
  using Ranking = std::vector<std::pair<double, int>>;
  Ranking Scores(RowPlace place, int heads) const {
    const auto [slot, position] = place;
    const int width = shape_.index_width;
    Ranking blocks;
    for (int last = kIndexRatio - 1; shape_.chosen > 0 && last <= position; last += kIndexRatio) {
      double score = 0;
      for (int head = 0; head < heads; ++head) {
        score += rows_[slot][position][weights_ + head] *
                 std::max(Dot(At(slot, position, index_queries_ + head * width, width),
                              At(slot, last, index_key_, width)),
                          0.0);
      }
      blocks.emplace_back(-score, last / kIndexRatio);
    }
    return blocks;
  }

  void KeepCandidates(RowPlace place, Ranking& keys) const {
    Ranking blocks;
    for (const auto& [score, key] : Scores(place, 1)) {
      if (key % kCandidateBlock == 0) blocks.emplace_back(score, key / kCandidateBlock);
      blocks.back().first = std::min(blocks.back().first, score);
    }
    if (!blocks.empty()) blocks.back().first = -HUGE_VAL;
    std::ranges::sort(blocks);
    for (size_t i = shape_.candidates; i < blocks.size(); ++i) {
      for (int j = 0; j < kCandidateBlock; ++j)
        keys[blocks[i].second * kCandidateBlock + j].first = HUGE_VAL;
    }
  }

  // The positions of the rows whose keys count.
  std::vector<int> Attended(RowPlace place) const {
    const int position = place.position;
    Ranking blocks = Scores(place, shape_.index_heads);
    if (shape_.candidates > 0) KeepCandidates(place, blocks);
    std::ranges::sort(blocks);
    std::vector<bool> is_left_out(position / kIndexRatio + 1);
    for (size_t i = shape_.chosen; i < blocks.size(); ++i) is_left_out[blocks[i].second] = true;
    std::vector<int> attended;
    for (int at = 0; at <= position; ++at) {
      if (at > position - shape_.window) attended.push_back(at);
      if (shape_.ratio > 0 && (at + 1) % shape_.ratio == 0 && !is_left_out[at / kIndexRatio]) {
        attended.push_back(at);
      }
    }
    return attended;
  }

  void Check(RowPlace place, const float* actual) const {
    const int width = shape_.width;
    const std::vector<int> attended = Attended(place);
    double worst = 0;
    for (int head = 0; head < shape_.heads; ++head) {
      const int key = keys_ + (head + shape_.first_in_group) / shape_.group_size * width;
      const int value = shape_.keys_are_values ? key : key + shape_.kv_heads * width;
      double total = shape_.window > 0 ? std::exp(sinks_[head]) : 0;
      std::vector<double> sum(width);
      for (const int at : attended) {
        const double weight =
            std::exp(attention_.scale * Dot(At(place.slot, place.position, head * width, width),
                                            At(place.slot, at, key, width)));
        total += weight;
        for (int i = 0; i < width; ++i) sum[i] += weight * rows_[place.slot][at][value + i];
      }
      for (int i = 0; i < width; ++i) {
        const double error = std::abs(actual[head * width + i] - sum[i] / total);
        worst = error <= worst ? worst : std::isnan(error) ? HUGE_VAL : error;
      }
    }
    EXPECT_LE(worst, kFloat16Rounding * kLargest)
        << absl::StrFormat("%d heads of %d, ratio %d, window %d, %d chosen, type %d: slot %d at %d",
                           shape_.heads, width, shape_.ratio, shape_.window, shape_.chosen,
                           static_cast<int>(shape_.type), place.slot, place.position);
  }

  Device& device_;
  Random& random_;
  const Shape shape_;
  const int index_queries_ = shape_.heads * shape_.width;
  const int keys_ = index_queries_ + shape_.index_heads * shape_.index_width;
  const int index_key_ = keys_ + 2 * shape_.kv_heads * shape_.width;
  const int weights_ = index_key_ + shape_.index_width;
  const int row_width_ = weights_ + RoundUp(shape_.index_heads, 4);
  std::vector<float> sinks_;
  SparseAttentionProblem attention_;
  KvEntries index_keys_;
  std::vector<std::vector<std::vector<float>>> rows_;  // By slot and position.
};

void CheckShape(Device& device, Random& random, Shape shape, int long_steps) {
  for (const KvType type : {KvType::kF16, KvType::kInt8}) {
    shape.type = type;
    Sequences sequences(device, random, shape);
    sequences.Step({0});
    sequences.Step({-1, 0}, {{1, 7}});
    sequences.Step({1}, {{0, 130}, {2, 5}}, 9);
    for (int i = 0; i < long_steps; ++i) sequences.Step({}, {{0, 299}}, 149);
    for (int i = 0; i < 4; ++i) sequences.Step({0});
    sequences.Step({2, -1, 0, 1, 3});
    sequences.Step({1}, {{0, 3}});
    device.Release();
  }
}

class EntriesTest : public OpsTest {
 protected:
  void SetUp() override { Open(kLimits, 3); }

  void Check(const Shape& shape) {
    if (GetParam() == "Cuda") return CheckShape(device(), random(), shape, 4);
    if (shape.heads <= 24) CheckShape(device(), random(), shape, shape.chosen > 0 ? 1 : 0);
  }
};

TEST_P(EntriesTest, AttendsToAllTokens) {
  Check({16, 2, 256, 8});
  Check({5, 3, 64, 3, 2});
  Check({20, 1, 128, 20});
}

TEST_P(EntriesTest, AttendsToChosenBlocksAndTheTokensAfterThem) {
  Check({.heads = 24,
         .kv_heads = 2,
         .width = 256,
         .group_size = 12,
         .index_heads = 4,
         .chosen = 100});
  Check({.heads = 4,
         .kv_heads = 2,
         .width = 64,
         .group_size = 3,
         .first_in_group = 2,
         .index_heads = 1,
         .index_width = 64,
         .chosen = 6});
}

TEST_P(EntriesTest, AttendsToAWindowAndChosenEntries) {
  for (const int heads : {8, 64}) {
    Check({.heads = heads,
           .kv_heads = 1,
           .width = 512,
           .group_size = heads,
           .ratio = 4,
           .window = 128,
           .index_heads = heads,
           .chosen = 50});
  }
}

TEST_P(EntriesTest, ChoosesEntriesWithinCandidateBlocks) {
  Check({.heads = 4,
         .kv_heads = 1,
         .width = 128,
         .group_size = 4,
         .ratio = 4,
         .window = 8,
         .index_heads = 4,
         .chosen = 10,
         .candidates = 7});
}

// As in multi-head latent attention.
TEST_P(EntriesTest, AttendsToChosenBlocksOfKeysThatAreValues) {
  Check({.heads = 6,
         .kv_heads = 1,
         .width = 512,
         .group_size = 6,
         .keys_are_values = true,
         .index_heads = 32,
         .chosen = 50});
}

TEST_P(EntriesTest, AttendsToAWindowAndAllEntriesOrNone) {
  for (const int ratio : {0, 24, 128}) {
    Check({.heads = 24,
           .kv_heads = 1,
           .width = ratio == 128 ? 512 : 128,
           .group_size = 24,
           .ratio = ratio,
           .window = 20});
  }
}

#ifdef YOKE_CUDA
// Gemma's global layers have the widest keys and values.
TEST(CudaEntriesTest, WidestHeadsFitInTuringsSharedMemory) {
  const StandInCard card({.shared_bytes = 64 * 1024});
  absl::StatusOr<std::unique_ptr<Backend>> backend = MakeCudaBackend("");
  if (absl::IsNotFound(backend.status())) GTEST_SKIP() << backend.status();
  Device device(std::move(backend).value(), kLimits);
  Random random(1);
  CheckShape(device, random, {16, 2, 512, 8}, 1);
  CheckShape(device, random, {16, 2, 256, 8}, 1);
}
#endif

INSTANTIATE_TEST_SUITE_P(, EntriesTest, ::testing::ValuesIn(kBackends), NameOfBackend);

}  // namespace
}  // namespace yoke::testing
