// The device's side of kernels/host_link.h and kernels/miss_channel.h, which lets an expert cache
// run where there is no GPU.
#include <array>
#include <atomic>
#include <functional>
#include <thread>

#include "kernels/cpu/cpu_ops.h"
#include "kernels/miss_channel.h"
#include "kernels/sampling_math.h"

namespace yoke::cpu {
namespace {

using Counts = std::array<uint32_t, kMaxExperts>;

// Returns false if the host will not respond.
template <class Done>
bool AwaitHost(HostSignals& signals, const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kHostTimeout;
  while (!done()) {
    if (std::atomic_ref(signals.closed).load() != 0 ||
        std::chrono::steady_clock::now() > deadline) {
      std::atomic_ref(signals.gave_up).store(1);
      return false;
    }
    std::this_thread::yield();
  }
  return true;
}

template <typename T>
void Post(T& word, T value) {
  std::atomic_ref(word).store(value);
}

// Returns the number of experts that have a count.
template <typename IsMissed>
uint32_t PostCounts(const Counts& counts, const IsMissed& is_missed, ExpertCount* list) {
  uint32_t listed = 0;
  for (uint32_t expert = 0; expert < counts.size(); ++expert) {
    if (counts[expert] > 0) Post(list[listed++], {expert, is_missed(expert), counts[expert]});
  }
  return listed;
}

void PostForecast(const Batch& batch, int experts, const MissRequest& request, uint32_t number) {
  const RoutingForecast& forecast = request.forecast;
  const int top_k = forecast.router.rule.top_k;
  Counts votes = {};
  std::array<uint64_t, kMaxExperts> keys;
  for (int row = 0; row < batch.rows; ++row) {
    if (batch.places[row].slot < 0) continue;
    for (int i = 0; i < experts; ++i) {
      keys[i] =
          RankKey(forecast.KeyOf(batch.places[row], i, forecast.logits[row * experts + i]), i);
    }
    std::partial_sort(keys.begin(), keys.begin() + top_k, keys.begin() + experts, std::greater());
    for (int rank = 0; rank < top_k; ++rank) votes[KeyIndex(keys[rank])] += forecast.VotesOf(rank);
  }
  LayerReport& report = request.ReportOf(number);
  const uint32_t count = PostCounts(votes, [](uint32_t) { return false; }, report.forecast);
  Post(report.forecast_head, {number, count, false, true});
}

void Apply(Ops& ops, const SlotUpdate& update, const Experts& experts, int hidden) {
  if (*update.victim == update.fetch.to) *update.victim = nullptr;
  *update.entry = update.fetch.to;
  ops.FetchExperts({&update.fetch, 1}, experts, hidden);
}

// This back end's uploads write an update's format last. Returns DeviceProgress::landed.
uint32_t TakeUploads(Ops& ops, const MissRequest& request, const Experts& experts) {
  uint32_t landed = 0;
  for (int i = 0; i < kMostUploads; ++i) {
    SlotUpdate& update = request.state->inbox[i];
    const int64_t format = std::atomic_ref(update.format).load();
    landed |= format != 0 ? 1U << i : 0;
    if (format != request.format) continue;
    Apply(ops, update, experts, request.inputs.width);
    update = {};
  }
  return landed;
}

}  // namespace

void CpuOps::FetchExperts(std::span<const Fetch> fetches, const Experts& shape, int hidden) {
  const int64_t bytes =
      shape.down.offset_bytes + hidden * WeightBytes(shape.down.type, shape.width);
  for (const Fetch& fetch : fetches) std::copy_n(fetch.from, bytes, fetch.to);
}

void CpuOps::RequestExperts(const Batch& batch, const Normed& /*input*/, const Routing& routing,
                            const Experts& experts, const MissRequest& request) {
  MissChannel& channel = *request.channel;
  LinkState& link = request.state->link;
  const uint32_t number = link.posted = link.closed + 1;
  LayerReport& report = request.ReportOf(number);
  Post(report.progress, {TakeUploads(*this, request, experts), 1});
  std::copy_n(RowsOf(routing.input).data, batch.rows * routing.input.width, request.inputs.data);
  Post(channel.inputs_posted, number);
  const bool forecasts = request.forecast.logits != nullptr;
  if (forecasts) PostForecast(batch, routing.experts, request, number);

  const auto is_absent = [&](uint32_t expert) {
    return request.Holds(static_cast<int>(expert)) && experts.slots[expert] == nullptr;
  };
  const auto* choices = work_.At<Choice>(work_.layout.choices);
  const auto per_row = static_cast<uint32_t>(routing.experts_per_row);
  Counts rows = {};
  int misses = 0;
  for (uint32_t pair = 0, missed = 0; pair < batch.rows * per_row; ++pair) {
    if (choices[pair].expert < 0) continue;
    const auto expert = static_cast<uint32_t>(choices[pair].expert);
    ++rows[expert];
    if (!is_absent(expert)) continue;
    misses += rows[expert] == 1 ? 1 : 0;
    Post(request.missed[missed++], {expert, pair / per_row + 1, choices[pair].weight});
  }
  const bool asks = misses > (request.always_asks ? 0 : request.state->most_unasked_misses);
  Post(report.head, {number, PostCounts(rows, is_absent, report.chosen), asks, forecasts});
  link.has_result = misses > 0;

  MissResponse response = {};
  const auto has_responded = [&] {
    response = std::atomic_ref(channel.response).load();
    return response.number == number;
  };
  if (!asks || !AwaitHost(channel.signals, has_responded)) return;
  link.has_result = response.has_result != 0;
  for (const SlotUpdate& update : std::span(channel.fetches, response.fetches)) {
    cpu::Apply(*this, update, experts, routing.input.width);
  }
}

void CpuOps::RequestLookup(const Batch& batch, const TokenTable& tokens,
                           const LookupRequest& request) {
  LinkState& link = *request.link.state;
  link.posted = link.closed + 1;
  link.has_result = true;
  for (int i = 0; i < batch.rows * request.length; ++i) {
    Post(request.tokens[i], request.WordAt(i, batch.places, tokens));
  }
}

void CpuOps::AddHostRows(int rows, const HostLink& link, const Sum& sum) {
  LinkState& state = *link.state;
  state.closed = state.posted;
  const auto has_finished = [&] {
    return HasReached(std::atomic_ref(link.signals->finished).load(), AwaitedRequest(state));
  };
  if (!AwaitHost(*link.signals, has_finished) || !state.has_result) return;
  for (int i = 0; i < rows * sum.rows.width; ++i) {
    sum.rows.data[i] = (sum.keep ? sum.rows.data[i] : 0) + sum.scale * link.result.data[i];
  }
}

}  // namespace yoke::cpu
