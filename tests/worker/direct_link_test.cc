// These need two kernels to run at once, which a sanitizer does not promise. So their names lack
// "Cuda", and tests/gpu.sh runs them apart.
#ifdef YOKE_CUDA
#include <cuda_runtime_api.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <thread>

#include "kernels/cuda/probes.h"
#include "kernels/packed_terms.h"
#include "tests/support/status_matchers.h"
#include "tests/worker/card_pair/card_pair.h"

namespace yoke::testing {
namespace {

using Kind = Exchange::Kind;

// An array on the device. Freeing it waits for the whole card, so both ranks first come to rest.
template <typename T>
class OnDevice {
 public:
  OnDevice(PairRank& own, const std::vector<T>& values)
      : own_(own), count_(std::ssize(values)), memory_(own.backend->Allocate(bytes()).value()) {
    own.backend->CopyIn(values.data(), data(), bytes());
  }
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice() {
    own_.meet();
    memory_.reset();
    own_.meet();
  }

  T* data() const { return reinterpret_cast<T*>(memory_.get()); }
  int64_t bytes() const { return count_ * int64_t{sizeof(T)}; }

  bool HasBitsOf(const std::vector<T>& expected) const {
    std::vector<T> values(count_);
    // A copy that blocks could keep the other rank from launching what this one waits for.
    if (!own_.backend->Finish().ok()) return false;
    own_.backend->CopyOut(data(), values.data(), bytes());
    return own_.backend->Finish().ok() && std::memcmp(values.data(), expected.data(), bytes()) == 0;
  }

 private:
  PairRank& own_;
  int64_t count_;
  Buffer memory_;
};

cudaStream_t StreamOf(Backend& gpu) { return static_cast<cudaStream_t>(gpu.stream()); }

// Unlike Backend::LaunchGraph, this launches nothing, so no kernel waits while a graph is set up.
cudaGraphExec_t Capture(Backend& gpu, const std::function<void()>& work) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t executable = nullptr;
  cudaStreamBeginCapture(StreamOf(gpu), cudaStreamCaptureModeRelaxed);
  work();
  cudaStreamEndCapture(StreamOf(gpu), &graph);
  cudaGraphInstantiateWithFlags(&executable, graph, 0);
  cudaGraphDestroy(graph);
  EXPECT_EQ(cudaGraphUpload(executable, StreamOf(gpu)), cudaSuccess);
  EXPECT_OK(gpu.Finish());
  return executable;
}

// Of unlike sizes, so that any other order of sums shows in the bits. Half are zeros, so that words
// often repeat.
std::vector<float> TermsOf(int rank, int count) {
  std::mt19937 random(rank);
  std::normal_distribution<float> normal;
  std::vector<float> terms(count);
  for (float& term : terms) {
    term = random() % 2 == 0 ? 0 : std::ldexp(normal(random), static_cast<int>(random() % 20));
  }
  return terms;
}

class DirectLinkTest : public ::testing::TestWithParam<bool> {
 protected:
  // A rank fails by the test's assertions, or by its link's status.
  static void OnBothRanks(const std::function<void(PairRank&)>& body, PairOptions options = {}) {
    options.has_peer_access = GetParam();
    const absl::Status status = OnCardPair(options, [&](PairRank& own) {
      body(own);
      return own.link != nullptr ? own.link->status() : absl::OkStatus();
    });
    if (absl::IsNotFound(status)) GTEST_SKIP() << status;
    EXPECT_OK(status);
  }
};

// With the other route, that makes a million. The words' round numbers wrap after 256 rounds, each
// at its own time, since the sizes differ.
TEST_P(DirectLinkTest, HalfAMillionRacingSumsGiveBothRanksTheRightBits) {
  constexpr int kSums = 1001;
  constexpr int kLaunches = 500;
  constexpr int kWidth = 3000;
  const std::vector terms = {TermsOf(0, 2 * kWidth), TermsOf(1, 2 * kWidth)};
  std::vector<Interval> parts(kSums);
  std::vector<float> expected(kWidth);
  for (std::mt19937 random(0); Interval & part : parts) {
    part.begin = static_cast<int>(random() % kWidth);
    part.end = part.begin + 1 + static_cast<int>(random() % kWidth);
    for (int i = part.begin; i < part.end; ++i)
      expected[i - part.begin] += terms[0][i] + terms[1][i];
  }
  const auto race = [&](PairRank& own) {
    Backend& gpu = *own.backend;
    cuda::DoNothing(gpu);
    const OnDevice own_terms(own, terms[own.rank]);
    const OnDevice sums(own, expected);
    std::mt19937 random(own.rank);
    std::array<cudaGraphExec_t, 8> graphs;  // Each has its own delays.
    for (cudaGraphExec_t& graph : graphs) {
      graph = Capture(gpu, [&] {
        gpu.Clear(sums.data(), sums.bytes());
        for (const Interval part : parts) {
          while (random() % 4 == 0) cuda::DoNothing(gpu);
          own.link->FusedAllReduce({Kind::kAllReduce}, own_terms.data() + part.begin, sums.data(),
                                   part.size());
        }
      });
    }
    own.meet();
    for (int launch = 0; launch < kLaunches; ++launch) {
      cudaGraphLaunch(graphs[random() % graphs.size()], StreamOf(gpu));
      if (sums.HasBitsOf(expected)) continue;
      ADD_FAILURE() << "rank " << own.rank << ", launch " << launch << ": " << own.link->status();
      break;
    }
    own.meet();
    std::ranges::for_each(graphs, cudaGraphExecDestroy);
  };
  OnBothRanks(race, {.first_multiprocessors = 8});
}

TEST_P(DirectLinkTest, CopiesKeepEveryBit) {
  OnBothRanks([](PairRank& own) {
    // Among them is the mark for a word that has not changed.
    std::vector<uint32_t> words(100'001);
    for (uint32_t i = 0; uint32_t& word : words) word = 0xFFA5A5A0U + i++ * 0x10001U % 0x90009U;
    words[1] = 0xFFA5A5A5U;
    for (const Exchange exchange :
         {Exchange{Kind::kBroadcast, 1}, {Kind::kBroadcast, 1}, {Kind::kSend, 0, 1}}) {
      const OnDevice data(own, own.rank == exchange.from ? words : std::vector(words.size(), 7U));
      own.link->Run(exchange, data.data(), data.bytes());
      EXPECT_TRUE(data.HasBitsOf(words));
    }
  });
}

TEST_P(DirectLinkTest, GathersAndReducesMoreThanAMailboxHolds) {
  constexpr int kWidth = 200'003;
  const std::vector terms = {TermsOf(0, 2 * kWidth), TermsOf(1, 2 * kWidth)};
  const std::vector<Interval> columns = {{0, kWidth - 5}, {kWidth - 5, kWidth}};
  std::vector<float> expected = terms[1];
  for (int i = 0; i < 2 * kWidth; ++i) {
    expected[i] = terms[0][i] + terms[i % kWidth < columns[0].end ? 0 : 1][i];
  }
  OnBothRanks([&](PairRank& own) {
    const OnDevice data(own, terms[own.rank]);
    own.link->GatherColumns(1, 2, {data.data(), kWidth}, columns);
    own.link->Run({.kind = Kind::kReduce, .to = 1}, data.data(), data.bytes());
    EXPECT_TRUE(data.HasBitsOf(own.rank == 1 ? expected : terms[0]));
  });
}

TEST_P(DirectLinkTest, APromptsTermsAreSummedAsTheyWerePacked) {
  constexpr int kCount = 2'200'000;  // Two pieces.
  const std::vector terms = {TermsOf(0, kCount), TermsOf(1, kCount)};
  const std::vector<float> residual(kCount, 0.1F);
  std::vector<float> expected = residual;
  using Group = float[kPackedTerms];
  for (int i = 0; i < kCount; i += kPackedTerms) {
    for (const std::vector<float>& own : terms) {
      AddTerms(PackTerms(reinterpret_cast<const Group&>(own[i])),
               reinterpret_cast<Group&>(expected[i]));
    }
  }
  OnBothRanks([&](PairRank& own) {
    const OnDevice own_terms(own, terms[own.rank]);
    const OnDevice sums(own, residual);
    own.link->FusedAllReduce({Kind::kAllReduce}, own_terms.data(), sums.data(), kCount);
    EXPECT_TRUE(sums.HasBitsOf(expected));
  });
}

TEST_P(DirectLinkTest, AWaitForASilentRankEndsWithAnAbortOrATimeout) {
  for (const bool aborts : {true, false}) {
    const auto wait_alone = [&](PairRank& own) {
      const OnDevice data(own, std::vector<float>(2048));
      if (own.rank == 1) return;
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < 100; ++i) own.link->Run({Kind::kAllReduce}, data.data(), data.bytes());
      if (aborts) {
        std::this_thread::sleep_for(std::chrono::milliseconds(50));
        EXPECT_OK(own.link->status());
        own.link->Abort();
      }
      EXPECT_OK(own.backend->Finish());
      EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(10));
      EXPECT_TRUE(absl::IsAborted(own.link->status()));
      own.link.reset();
    };
    OnBothRanks(wait_alone, {.timeout = std::chrono::seconds(aborts ? 20 : 1)});
  }
}

INSTANTIATE_TEST_SUITE_P(PeerAccess, DirectLinkTest, ::testing::Bool());

}  // namespace
}  // namespace yoke::testing
#endif
