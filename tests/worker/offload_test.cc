// The cache's policy, and the division of misses.
#include <gmock/gmock.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "worker/offload/expert_cache.h"
#include "worker/offload/miss_balancer.h"

namespace yoke {
namespace {

using ::testing::ElementsAre;

class CacheTest : public ::testing::Test {
 protected:
  ExpertCache Make(const std::vector<int64_t>& sizes, int64_t bytes, int least = 1, int most = 0) {
    std::vector<ExpertCache::Expert> experts(sizes.size());
    std::ranges::transform(sizes, experts.begin(),
                           [](int64_t size) { return ExpertCache::Expert{size}; });
    ids_.resize(sizes.size());
    std::iota(ids_.begin(), ids_.end(), 0);
    return {{arena_.data(), bytes, least, most}, experts};
  }

  // One pass of one layer, which fetches every miss. Returns their number.
  int Visit(ExpertCache& cache, const std::vector<int>& ids) {
    cache.BeginLayer();
    for (const int id : ids) cache.Use(id, 1);
    int misses = 0;
    for (const int id : ids) {
      if (cache.Find(id) != nullptr) continue;
      cache.Admit(id);
      ++misses;
    }
    room_ = cache.Room(8);
    cache.EndPass();
    return misses;
  }

  std::vector<std::byte> arena_ = std::vector<std::byte>(4096);
  std::vector<int> ids_;
  int room_ = 0;  // For experts of 8 bytes, at the end of the last layer.
};

TEST_F(CacheTest, SizesShareTheArenaInProportionAndGetTheirLeast) {
  std::vector<int64_t> sizes(90, 2);
  sizes.insert(sizes.end(), 30, 4);
  EXPECT_EQ(Make(sizes, 100).Room(2), 30);
  EXPECT_EQ(Make(sizes, 100).Room(4), 10);
  EXPECT_EQ(Make(sizes, 100, 15).Room(4), 15);
  EXPECT_EQ(Make(sizes, 100, 1, 4).Room(2), 3);
  EXPECT_EQ(Make(sizes, 4096).Room(2), 90);
}

TEST_F(CacheTest, SlotsInTheAnnexAreGivenUpWhileAnyPartOfThemIsReserved) {
  const std::span<std::byte> kv_memory = std::span(arena_).subspan(1000, 80);
  const std::vector<ExpertCache::Expert> experts(50, {8});
  ExpertCache cache({arena_.data(), 40, 1, 0, kv_memory}, experts);
  std::vector<int> ids(15);
  std::iota(ids.begin(), ids.end(), 0);
  EXPECT_EQ(Visit(cache, ids), 15);
  cache.Reserve(kv_memory.subspan(0, 20), true);
  cache.Reserve(kv_memory.subspan(20, 20), true);
  const auto lies_in_use = [&](int id) {
    return cache.Find(id) >= &kv_memory[0] && cache.Find(id) < &kv_memory[40];
  };
  ids.resize(10);
  for (int round = 0; round < 3; ++round) {
    for (int& id : ids) id += 10;
    EXPECT_GE(Visit(cache, ids), 5);
    EXPECT_TRUE(std::ranges::none_of(ids, lies_in_use));
  }
  EXPECT_THAT(cache.Refill({49}), ElementsAre());
  cache.BeginLayer();
  cache.Reserve(kv_memory.subspan(0, 20), false);
  EXPECT_EQ(cache.Room(8), 12) << "the third slot reaches into the second part";
  cache.Reserve(kv_memory.subspan(20, 20), false);
  EXPECT_EQ(cache.Room(8), 15);
}

TEST_F(CacheTest, ALayerKeepsItsOwnExpertsAndSlotsNeverOverlap) {
  ExpertCache cache = Make(std::vector<int64_t>(300, 8), 800);
  std::mt19937 random(1);
  for (int pass = 0; pass < 200; ++pass) {
    std::vector<int> ids;
    std::ranges::sample(ids_, std::back_inserter(ids), 1 + pass % 100, random);
    Visit(cache, ids);
    ASSERT_EQ(room_, 100 - std::ssize(ids));
    ASSERT_TRUE(std::ranges::all_of(ids, [&](int id) { return cache.Find(id) != nullptr; }));
    std::multiset<std::byte*> slots;
    for (const int id : ids_) slots.insert(cache.Find(id));
    ASSERT_EQ(std::set(slots.begin(), slots.end()).size(), 1 + slots.size() - slots.count(nullptr));
  }
}

TEST_F(CacheTest, AHeldExpertStaysAndABetterOneIsNotEvictedForAWorse) {
  ExpertCache cache = Make(std::vector<int64_t>(20, 1), 2);
  Visit(cache, {0});
  cache.Hold(0);
  for (int id = 1; id < 10; ++id) Visit(cache, {id});
  EXPECT_NE(cache.Find(0), nullptr) << "it scores lowest";
  EXPECT_EQ(cache.Admit(10, cache.Score(9)), std::nullopt);
  cache.Release(0);
  EXPECT_EQ(cache.Admit(10, cache.Score(9)).value().victim, 0);
  EXPECT_EQ(cache.Admit(11).value().victim, 9);
  EXPECT_EQ(cache.Admit(12), std::nullopt) << "the layer uses both slots";
  cache.EndPass();
  cache.Evict(11);
  EXPECT_EQ(cache.Admit(12, 0).value().victim, ExpertCache::kEmpty);
}

TEST_F(CacheTest, AFrequentExpertOutlivesAScanAndANewTopicTakesOver) {
  ExpertCache cache = Make(std::vector<int64_t>(200, 1), 20);
  for (int pass = 0; pass < 300; ++pass) Visit(cache, {0, 1});
  for (int id = 2; id < 150; ++id) Visit(cache, {id});
  EXPECT_EQ(Visit(cache, {0, 1}), 0);
  EXPECT_EQ(Visit(cache, {160, 161, 162}), 3);
  Visit(cache, {170});
  EXPECT_EQ(Visit(cache, {160, 161, 162}), 0);
}

TEST_F(CacheTest, LentSlotsAreRefilledWithTheBest) {
  ExpertCache cache = Make(std::vector<int64_t>(10, 10), 40);
  cache.Use(7, 1);
  EXPECT_THAT(cache.Refill(ids_), ElementsAre(0, 1, 2, 7));
  EXPECT_EQ(cache.Find(7), arena_.data() + 30);
  cache.Vacate(11);
  EXPECT_EQ(cache.Find(1), nullptr);
  EXPECT_NE(cache.Find(0), nullptr);
  cache.Use(9, 1);
  EXPECT_THAT(cache.Refill(ids_), ElementsAre(1, 9));
  EXPECT_THAT(cache.Refill(ids_), ElementsAre());
}

constexpr int64_t kExpertBytes = 3'000'000;

// The part of the misses that is fetched, once the balancer has seen such a machine.
double FetchedPart(double pcie_bytes_per_second, double cores_bytes_per_second, int rows = 1) {
  MissBalancer balancer(25e9, 25e9);
  const std::vector<MissBalancer::Miss> misses(8);
  int fetched = 0;
  for (int layer = -1000; layer < 1000; ++layer) {
    const int fetches = balancer.Split(misses, 8, kExpertBytes, rows);
    balancer.NoteDevice(rows, fetches * kExpertBytes,
                        15e-6 + 3e6 * fetches / pcie_bytes_per_second);
    const int left = 8 - fetches;
    if (left > 0)
      balancer.NoteCpu(std::span(misses).last(left), kExpertBytes,
                       12e-6 + 3e6 * left / cores_bytes_per_second);
    if (layer >= 0) fetched += fetches;
  }
  return fetched / 8000.0;
}

TEST(MissBalancerTest, FollowsTheRatesOfRealLayers) {
  EXPECT_NEAR(FetchedPart(50e9, 50e9), 0.5, 0.01);
  EXPECT_NEAR(FetchedPart(50e9, 16e9), 0.75, 0.01);
  // PCIe 3.0 x8 beside eight AVX2 cores.
  EXPECT_NEAR(FetchedPart(6.2e9, 35e9), 0.125, 0.01);
  EXPECT_NEAR(FetchedPart(6.2e9, 35e9, 4), 0.125, 0.01);
  EXPECT_NEAR(FetchedPart(50e9, 16e9, 4), 0.75, 0.01);
}

TEST(MissBalancerTest, StillFetchesNowAndThenOverAHopelessBus) {
  EXPECT_THAT(FetchedPart(0.5e9, 100e9), ::testing::AllOf(::testing::Gt(0), ::testing::Lt(0.005)));
}

TEST(MissBalancerTest, LeavesTheCpuTheExpertsWithFewRowsAndThoseThatCannotBeFetched) {
  MissBalancer balancer(50e9, 100e9);
  const std::vector<MissBalancer::Miss> misses = {{60}, {40}, {30}, {1}, {1}, {1}};
  EXPECT_EQ(balancer.Split(misses, 6, kExpertBytes), 3);
  EXPECT_EQ(balancer.Split(misses, 2, kExpertBytes), 2);
}

TEST(MissBalancerTest, FetchesLessForAVerifyBatchThatKeepsTheDeviceBusy) {
  MissBalancer balancer(50e9, 50e9);
  for (int layer = 0; layer < 1000; ++layer) balancer.NoteDevice(4, 2 * kExpertBytes, 252e-6);
  const std::vector<MissBalancer::Miss> misses(8);
  EXPECT_EQ(balancer.Split(misses, 8, kExpertBytes, 4), 3);
  EXPECT_EQ(balancer.Split(misses, 8, kExpertBytes, 1), 4);
}

TEST(MissBalancerTest, TheDeviceWaitsForAResponseOnlyWhereTheBusBeatsTheCores) {
  EXPECT_EQ(MissBalancer(6e9, 35e9).MostUnaskedMisses(kExpertBytes, 1), kMaxExperts);
  EXPECT_EQ(MissBalancer(25e9, 20e9).MostUnaskedMisses(kExpertBytes, 1), 1);
  EXPECT_EQ(MissBalancer(50e9, 10e9).MostUnaskedMisses(kExpertBytes, 1), 0);
}

TEST(MissBalancerTest, LeavesTheCpuMoreOfWhatIsInItsCaches) {
  MissBalancer balancer(50e9, 50e9);
  EXPECT_EQ(balancer.Split(std::vector<MissBalancer::Miss>(8), 8, kExpertBytes), 4);
  EXPECT_EQ(balancer.Split(std::vector<MissBalancer::Miss>(8, {1, 1}), 8, kExpertBytes), 3);
}

}  // namespace
}  // namespace yoke
