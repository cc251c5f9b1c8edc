// What a device with an expert cache tells the host of a layer.
#include <map>
#include <set>

#include "kernels/miss_channel.h"
#include "tests/kernels/ops_fixture.h"

namespace yoke::testing {
namespace {

// A forecast by the layer's own router must name its choices, whatever decides those.
TEST_P(OpsTest, ReportsChoicesMissesAndAForecastThatFollowsBiasesAndHashes) {
  constexpr int kRows = 3;
  constexpr int kExperts = 96;
  constexpr int kHeld = 80;
  constexpr int kTopK = 4;
  constexpr int kWidth = 256;
  const Matrix logits = device().Load(RandomWeights(random(), WeightType::kF32, kExperts, kWidth));
  const float* bias = device().Upload(RandomNormal(random(), kExperts, 0, 1));
  const ExpertSelection by_token = {
      .token_experts = device().Upload<int32_t>({1, 2, 3, 4, 95, 7, 30, 8}),
      .tokens = {device().Upload<int32_t>({1, 0}), 2}};
  const Batch batch = device().MakeBatch({{0, 0}, {0, 1}, {}}, kRows);
  const Normed input = {
      {device().Upload(RandomActivations(random(), kRows, kWidth)), kWidth}, nullptr, kEpsilon};
  std::vector<const std::byte*> slots(kExperts);
  for (int expert = 0; expert < kHeld; expert += 2) slots[expert] = logits.data;

  for (const Router& router : {Router{logits, {kTopK}},
                               {.logits = logits, .rule = {kTopK}, .logit_bias = bias},
                               {logits, {kTopK, RouterScore::kSigmoid}, {bias}},
                               {logits, {kTopK, RouterScore::kSqrtSoftplus}, by_token}}) {
    const Rows guess = device().FilledRows(kRows, kExperts, 0);
    const MissRequest request = {
        .channel = device().Upload(std::vector<MissChannel>(1)),
        .state = device().Upload(std::vector{MissState{.most_unasked_misses = kExperts}}),
        .missed = device().Upload(std::vector<MissedPair>(size_t{kRows} * kTopK)),
        .inputs = device().FilledRows(kRows, kWidth, 0),
        .end_held = kHeld,
        .format = 1,
        .forecast = {guess.data, router}};
    device()->NormGemm(kRows, input, {&logits, 1}, guess);
    device()->RequestExperts(batch, input, device()->Route(batch, input, router),
                             {.slots = device().Upload(slots), .width = 32}, request);

    const LayerReport report = device().Download(&request.ReportOf(1), 1)[0];
    std::set<int> chosen, forecast;
    std::map<int, int> misses, listed;
    int choices = 0;
    for (const ExpertCount each : std::span(report.chosen, report.head.count)) {
      chosen.insert(static_cast<int>(each.expert));
      choices += each.count;
      EXPECT_EQ(each.is_missed != 0, each.expert < kHeld && each.expert % 2 == 1);
      if (each.is_missed) misses[static_cast<int>(each.expert)] = static_cast<int>(each.count);
    }
    for (const ExpertCount each : std::span(report.forecast, report.forecast_head.count)) {
      forecast.insert(static_cast<int>(each.expert));
    }
    for (const MissedPair pair : device().Download(request.missed, int64_t{kRows} * kTopK)) {
      if (pair.row_number > 0) ++listed[static_cast<int>(pair.expert)];
    }
    EXPECT_EQ(choices, 2 * kTopK) << "the padding row chooses none";
    EXPECT_EQ(forecast, chosen);
    EXPECT_EQ(listed, misses);
  }
}

}  // namespace
}  // namespace yoke::testing
