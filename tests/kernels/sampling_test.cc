// Sample, AppendTokens and GatherRows.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "absl/strings/str_format.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

constexpr int kSlotTokens = 48;
constexpr int kPromptLength = 10;

// Log-probabilities are differences of float32 values below 64, whose steps are up to 2^-18, and
// the sum behind them has a relative error of the same order.
constexpr double kLogprobTolerance = 0x1p-15;

// One call of Sample. Slots run against rows, so that confusing the two shows.
struct Draws {
  Draws(int row_count, int vocabulary_size, const Sampling& all)
      : rows(row_count),
        vocabulary(vocabulary_size),
        logits(size_t{1} * rows * vocabulary),
        tokens(size_t{1} * rows * kSlotTokens),
        sampling(rows, all) {
    for (int row = 0; row < rows; ++row) {
      places.push_back({rows - 1 - row, 20 + row % 20});
      sampling[row].seed += row;
    }
  }

  std::span<float> Logits(size_t row) {
    return {&logits[row * vocabulary], size_t{1} * vocabulary};
  }
  std::span<int32_t> Sequence(int row) {
    return {&tokens[size_t{kSlotTokens} * places[row].slot], places[row].position + size_t{1}};
  }

  std::vector<SampledToken> Run(Device& device) const {
    SampledToken* out = device.Upload(std::vector<SampledToken>(rows));
    device->Sample(rows, device.Upload(places), {device.Upload(logits), vocabulary},
                   {device.Upload(tokens), kSlotTokens}, device.Upload(sampling), out);
    std::vector<SampledToken> sampled = device.Download(out, rows);
    device.Release();
    return sampled;
  }

  int rows;
  int vocabulary;
  std::vector<float> logits;
  std::vector<int32_t> tokens;
  std::vector<RowPlace> places;
  std::vector<Sampling> sampling;
};

std::string Describe(const Sampling& s, int vocabulary) {
  return absl::StrFormat("%d tokens, penalties %g %g %g, temperature %g, k %d, p %g, min_p %g",
                         vocabulary, s.repetition_penalty, s.presence_penalty, s.frequency_penalty,
                         s.temperature, s.top_k, s.top_p, s.min_p);
}

// Compares with the sorting reference. Odd rows have coarse logits, and so many ties.
void CheckDraws(Device& device, Random& random, Sampling sampling, int vocabulary, int rows) {
  sampling.prompt_length = kPromptLength;
  sampling.seed = random();
  Draws draws(rows, vocabulary, sampling);
  for (int row = 0; row < rows; ++row) {
    const std::span<float> logits = draws.Logits(row);
    // Some rows are all negative, which turns the repetition penalty around.
    const std::vector<float> values =
        RandomNormal(random, vocabulary, row % 4 == 2 ? -12 : 0, row % 3 == 0 ? 3 : 1);
    std::ranges::transform(values, logits.begin(), [&](float value) {
      return row % 2 == 0 ? value : std::round(value * 2) / 2;
    });
    const std::vector<int> best = RankTokens(logits);
    for (int32_t& token : draws.Sequence(row)) token = best[random() % 12];
  }
  const std::vector<SampledToken> sampled = draws.Run(device);
  int wrong = 0;
  std::string first;
  for (int row = 0; row < rows; ++row) {
    const std::span<const float> logits = draws.Logits(row);
    const std::vector<int> possible =
        PossibleDraws(logits, draws.sampling[draws.places[row].slot], draws.Sequence(row));
    const double logprob =
        logits[std::clamp(sampled[row].token, 0, vocabulary - 1)] - LogSumExp(logits);
    if (std::ranges::count(possible, sampled[row].token) == 1 &&
        std::abs(sampled[row].logprob - logprob) <= kLogprobTolerance) {
      continue;
    }
    if (wrong++ > 0) continue;
    first = absl::StrFormat("row %d drew %d for %d, with logprob %.7g for %.7g", row,
                            sampled[row].token, possible[0], sampled[row].logprob, logprob);
  }
  EXPECT_EQ(wrong, 0) << Describe(sampling, vocabulary) << ", " << rows << " rows: " << first;
}

void CheckVocabularies(Device& device, Random& random, const std::vector<Sampling>& settings) {
  for (const Sampling& sampling : settings) {
    CheckDraws(device, random, sampling, 512, 64);
    CheckDraws(device, random, sampling, 1001, 1);
    CheckDraws(device, random, sampling, 151936, 2);
  }
}

// How often each token is drawn from the same logits, over 64 * `rounds` seeds.
std::map<int, int> CountDraws(Device& device, const std::vector<float>& logits, Sampling sampling,
                              int rounds) {
  std::map<int, int> counts;
  for (int round = 0; round < rounds; ++round, sampling.seed += 64) {
    Draws draws(64, static_cast<int>(logits.size()), sampling);
    for (int row = 0; row < 64; ++row) std::ranges::copy(logits, draws.Logits(row).begin());
    for (const SampledToken& sampled : draws.Run(device)) ++counts[sampled.token];
  }
  return counts;
}

std::set<int> TokensDrawn(Device& device, const std::vector<float>& logits,
                          const Sampling& sampling) {
  std::set<int> tokens;
  for (const auto& [token, count] : CountDraws(device, logits, sampling, 2)) tokens.insert(token);
  return tokens;
}

TEST_P(OpsTest, SamplesWithTemperature) {
  CheckVocabularies(device(), random(),
                    {{.temperature = 0}, {.temperature = 0.3F}, {}, {.temperature = 2}});
}

TEST_P(OpsTest, SamplesWithEachFilter) {
  CheckVocabularies(device(), random(),
                    {{.top_k = 1},
                     {.temperature = 3, .top_k = 3},
                     {.top_k = 300},
                     {.top_k = 5000},
                     {.top_k = 1 << 30},
                     {.top_p = 0},
                     {.top_p = 0.1F},
                     {.temperature = 1.5F, .top_p = 0.9F},
                     {.min_p = 0.05F},
                     {.temperature = 2, .min_p = 0.6F}});
}

TEST_P(OpsTest, SamplesWithFiltersInOrder) {
  CheckVocabularies(device(), random(),
                    {{.temperature = 0.7F, .top_k = 20, .top_p = 0.8F},
                     {.temperature = 2, .top_k = 8, .top_p = 0.55F, .min_p = 0.4F},
                     {.top_p = 0.5F, .min_p = 0.2F}});
}

TEST_P(OpsTest, SamplesWithPenalties) {
  CheckVocabularies(device(), random(),
                    {{.repetition_penalty = 1.3F, .temperature = 0},
                     {.presence_penalty = 1.5F, .temperature = 0},
                     {.frequency_penalty = 0.25F, .temperature = 0},
                     {.frequency_penalty = -0.5F, .temperature = 0.5F},
                     {1.1F, 0.5F, 0.25F, 0.8F, 40, 0.9F, 0.01F}});
}

TEST_P(OpsTest, SamplesTiesTowardsTheLowestToken) {
  std::vector<float> logits(3000, -40);
  for (const int token : {2999, 7, 1500, 64}) logits[token] = 5;
  EXPECT_EQ(TokensDrawn(device(), logits, {.temperature = 0}), (std::set{7}));
  EXPECT_EQ(TokensDrawn(device(), logits, {.top_k = 2}), (std::set{7, 64}));
  EXPECT_EQ(TokensDrawn(device(), logits, {.top_p = 0.6F}), (std::set{7, 64, 1500}));
  EXPECT_EQ(TokensDrawn(device(), logits, {.min_p = 1}), (std::set{7, 64, 1500, 2999}));
  EXPECT_EQ(TokensDrawn(device(), std::vector<float>(3000), {.top_k = 3}), (std::set{0, 1, 2}));
}

TEST_P(OpsTest, SamplesOnlyAllowedTokensWithTheModelsLogprobs) {
  constexpr int kVocabulary = 3001;
  std::vector<float> logits = RandomNormal(random(), kVocabulary);
  std::vector<uint32_t> mask(kVocabulary / 32 + 1);
  for (const auto& [token, logit] : {std::pair(31, -30.0F), {1500, -30.1F}, {3000, -29.9F}}) {
    logits[token] = logit;
    mask[token / 32] |= 1U << token % 32;
  }
  const std::pair<Sampling, std::set<int>> cases[] = {
      {{.temperature = 0}, {3000}},       {{}, {31, 1500, 3000}},
      {{.top_k = 2}, {31, 3000}},         {{.top_k = 5, .top_p = 0.99F}, {31, 1500, 3000}},
      {{.top_k = 900}, {31, 1500, 3000}}, {{.repetition_penalty = 2, .top_p = 0.5F}, {31, 3000}},
      {{.min_p = 0.95F}, {3000}}};
  for (const auto& [sampling, expected] : cases) {
    Draws draws(64, kVocabulary, sampling);
    const uint32_t* words = device().Upload(mask);
    for (const auto [slot, position] : draws.places)
      draws.sampling[slot].masks = {words, position, 1};
    for (int row = 0; row < draws.rows; ++row) std::ranges::copy(logits, draws.Logits(row).begin());
    std::set<int> drawn;
    for (const SampledToken& sampled : draws.Run(device())) {
      drawn.insert(sampled.token);
      EXPECT_NEAR(sampled.logprob, logits.at(sampled.token) - LogSumExp(logits), kLogprobTolerance);
    }
    EXPECT_EQ(drawn, expected) << Describe(sampling, kVocabulary);
  }
}

TEST_P(OpsTest, EachRowOfAVerifyBatchHasItsOwnMask) {
  Draws draws(5, 40, {.temperature = 0});
  const uint32_t* words = device().Upload<uint32_t>({1U << 3, 0, 0, 1U << 2, 1U << 9, 0});
  for (int row = 0; row < draws.rows; ++row) {
    draws.places[row] = {0, 20 + row};
    draws.Logits(row)[7] = 1;
  }
  draws.sampling[0].masks = {words, 21, 3};
  std::vector<int> drawn;
  for (const SampledToken& sampled : draws.Run(device())) drawn.push_back(sampled.token);
  EXPECT_EQ(drawn, std::vector({7, 3, 34, 9, 7}));
}

TEST_P(OpsTest, SamplesAsIfBiasesWereAddedToThePenalisedLogits) {
  constexpr int kVocabulary = 5003;
  constexpr int kCounts[] = {kMaxLogitBiases, 0, 1, 2, 3, 300};
  for (const Sampling& sampling :
       {Sampling{.temperature = 0}, Sampling{}, Sampling{.top_k = 3}, Sampling{.top_p = 0.7F},
        Sampling{.min_p = 0.3F}, Sampling{1.5F, 0.5F, 0.25F, 0.8F, 40, 0.9F, 0.01F}}) {
    Draws draws(24, kVocabulary, sampling);
    draws.logits = RandomNormal(random(), int64_t{draws.rows} * kVocabulary);
    std::vector<std::vector<int>> possible;
    for (int row = 0; row < draws.rows; ++row) {
      // The first and the last token come first, since a search is most likely to miss those.
      std::map<int32_t, float> by_token;
      for (int i = 0; std::ssize(by_token) < kCounts[row % 6]; ++i) {
        const int token =
            i < 2 ? i * (kVocabulary - 1) : static_cast<int>(random()() % kVocabulary);
        by_token[token] = i % 5 == 4 ? -100 : RandomNormal(random(), 1, 8)[0];
      }
      std::vector<LogitBias> biases;
      biases.reserve(by_token.size());
      for (const auto& [token, bias] : by_token) biases.push_back({token, bias});
      for (int32_t& token : draws.Sequence(row)) {
        token = biases.empty() ? 5 : biases[random()() % biases.size()].token;
      }
      Sampling& own = draws.sampling[draws.places[row].slot];
      own.biases = biases.data();
      own.bias_count = static_cast<int32_t>(biases.size());
      possible.push_back(PossibleDraws(draws.Logits(row), own, draws.Sequence(row)));
      own.biases = biases.empty() ? nullptr : device().Upload(biases);
    }
    const std::vector<SampledToken> sampled = draws.Run(device());
    for (int row = 0; row < draws.rows; ++row) {
      SCOPED_TRACE(Describe(sampling, kVocabulary) + absl::StrFormat(", row %d", row));
      ASSERT_EQ(std::ranges::count(possible[row], sampled[row].token), 1);
      const std::span<const float> logits = draws.Logits(row);
      EXPECT_NEAR(sampled[row].logprob, logits[sampled[row].token] - LogSumExp(logits),
                  kLogprobTolerance);
    }
  }
}

TEST_P(OpsTest, ABiasNeitherLiftsAMaskNorChangesTheAlternatives) {
  Draws draws(1, 64, {.temperature = 0, .top_logprobs = 1});
  draws.logits[9] = 4;
  Sampling& sampling = draws.sampling[0];
  sampling.masks = {device().Upload<uint32_t>({~0U, 0}), draws.places[0].position, 1};
  sampling.biases = device().Upload<LogitBias>({{9, -100}, {20, 1}, {40, 100}});
  sampling.bias_count = 3;
  const SampledToken sampled = draws.Run(device())[0];
  EXPECT_EQ(sampled.token, 20);
  EXPECT_EQ(sampled.top_tokens[0], 9);
}

TEST_P(OpsTest, SamplesTheBestAtATinyTemperature) {
  std::vector<float> logits = RandomNormal(random(), 512);
  logits[300] = 9;
  EXPECT_EQ(TokensDrawn(device(), logits, {.temperature = 1e-30F, .top_p = 0.9F}), (std::set{300}));
}

TEST_P(OpsTest, SamplesFromTheSoftmax) {
  constexpr int kRounds = 100;
  constexpr int kLikely = 16;
  std::vector<float> logits(512, -50);
  double total = 0;
  for (size_t i = 0; i < kLikely; ++i) {
    logits[i * 31] = 0.15F * static_cast<float>(i);
    total += std::exp(logits[i * 31] / 0.8);
  }
  const std::map<int, int> counts = CountDraws(device(), logits, {.temperature = 0.8F}, kRounds);
  ASSERT_EQ(counts.size(), size_t{kLikely});
  double chi_square = 0;
  for (const auto& [token, count] : counts) {
    const double expected = 64 * kRounds * std::exp(logits[token] / 0.8) / total;
    chi_square += (count - expected) * (count - expected) / expected;
  }
  EXPECT_LT(chi_square, 37.7);  // The 99.9th percentile at 15 degrees of freedom.
}

TEST_P(OpsTest, ScoresPromptsAndReportsAlternatives) {
  for (const int vocabulary : {512, 151936}) {
    Draws draws(5, vocabulary, {.repetition_penalty = 2, .temperature = 0.5F, .top_k = 1});
    draws.logits = RandomNormal(random(), 5L * vocabulary, 0, 3);
    for (float& logit : draws.Logits(1)) logit = std::round(logit);
    for (int32_t& token : draws.tokens) token = static_cast<int32_t>(random()() % vocabulary);
    const int reported[] = {0, kMaxTopLogprobs, 1, 5};
    for (int row = 0; row < 4; ++row) {
      Sampling& sampling = draws.sampling[draws.places[row].slot];
      sampling.top_logprobs = reported[row];
      sampling.prompt_length = draws.places[row].position + (row == 3 ? 1 : 2);
    }
    draws.places[4] = {};
    const std::vector<SampledToken> sampled = draws.Run(device());
    for (int row = 0; row < 4; ++row) {
      SCOPED_TRACE(absl::StrFormat("%d tokens, row %d", vocabulary, row));
      const std::span<const float> logits = draws.Logits(row);
      const RowPlace place = draws.places[row];
      const int token =
          row == 3 ? PossibleDraws(logits, draws.sampling[place.slot], draws.Sequence(row))[0]
                   : draws.tokens[place.slot * kSlotTokens + place.position + 1];
      const double log_total = LogSumExp(logits);
      EXPECT_EQ(sampled[row].token, token);
      EXPECT_NEAR(sampled[row].logprob, logits[token] - log_total, kLogprobTolerance);
      std::vector<int> best = RankTokens(logits);
      best.resize(reported[row]);
      EXPECT_EQ(std::vector(sampled[row].top_tokens, sampled[row].top_tokens + best.size()), best);
      for (size_t i = 0; i < best.size(); ++i) {
        ASSERT_NEAR(sampled[row].top_logprobs[i], logits[best[i]] - log_total, kLogprobTolerance);
      }
    }
  }
}

TEST_P(OpsTest, SamplesWithinTheVocabularyFromLogitsThatAreNotFinite) {
  for (Sampling sampling : {Sampling{.temperature = 0}, Sampling{},
                            Sampling{1.2F, 1, 1, 1, 40, 0.9F, 0.1F}, Sampling{.top_p = 0.5F}}) {
    sampling.top_logprobs = 3;
    Draws draws(6, 1000, sampling);
    draws.logits = RandomNormal(random(), 6000);
    std::ranges::fill(draws.Logits(0), NAN);
    std::ranges::fill(draws.Logits(1), -NAN);
    std::ranges::fill(draws.Logits(2), -INFINITY);
    draws.Logits(3)[999] = NAN;
    draws.Logits(4)[5] = -NAN;
    draws.Logits(5)[77] = INFINITY;
    const std::vector<SampledToken> sampled = draws.Run(device());
    for (int row = 0; row < 6; ++row) {
      SCOPED_TRACE(Describe(sampling, 1000) + absl::StrFormat(", row %d", row));
      EXPECT_FALSE(std::isfinite(sampled[row].logprob));
      for (const int token :
           {sampled[row].token, sampled[row].top_tokens[0], sampled[row].top_tokens[2]}) {
        EXPECT_TRUE(token >= 0 && token < 1000) << token;
      }
    }
  }
}

TEST_P(OpsTest, AppendsTokens) {
  const TokenTable table = {device().Upload(std::vector<int32_t>(8, 9)), 4};
  device()->AppendTokens(3, device().Upload<RowPlace>({{1, 0}, {-1, 3}, {0, 2}}),
                         device().Upload<SampledToken>({{11}, {12}, {13}}), table);
  EXPECT_EQ(device().Download(table.tokens, 8), (std::vector{9, 9, 9, 13, 9, 11, 9, 9}));
}

TEST_P(OpsTest, PicksRows) {
  const std::vector<float> input = RandomNormal(random(), 5L * 576);
  const Table all = Exactly(input, 576);
  const Rows out = device().FilledRows(3, 576, NAN);
  device()->GatherRows(3, device().Upload<int32_t>({4, 0, 4}), {device().Upload(input), 576}, out);
  EXPECT_TABLE(device().Download(out, 3), 576, (Table{all[4], all[0], all[4]}), "PickRows");
}

}  // namespace
}  // namespace yoke::testing
