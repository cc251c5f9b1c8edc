// How a device with an expert cache tells the host of each layer's choices, by the rules of
// host_link.h. The device finds its hits in its own slot table, and the host computes the misses.
//
// Only the device edits the table during a pass, at the start of a layer's experts, and it fills a
// slot in the same place in its stream. So no kernel can see half of an expert.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/host_link.h"
#include "kernels/rowwise/routing.h"

namespace yoke {

// The most experts that are on their way into the cache in the background.
inline constexpr int kMostUploads = 32;

// Puts an expert into the slot at `fetch.to`. No field is zero.
struct SlotUpdate {
  Fetch fetch;
  const std::byte** entry;   // The expert's, in the slot table.
  const std::byte** victim;  // Becomes null if it points at the slot.
  int64_t format;            // As MissRequest::format.
};

struct ReportHead {
  uint64_t number : 32;
  uint64_t count : 30;  // Of the list that it heads.
  uint64_t awaits_response : 1;
  uint64_t has_forecast : 1;
};

struct ExpertCount {
  uint32_t expert : 10;
  uint32_t is_missed : 1;
  uint32_t count : 21;  // Not zero.
};

struct alignas(8) DeviceProgress {
  // A bit for each entry of MissState::inbox that had arrived. The device has applied those of the
  // layer's format, and is done with their staging buffers by its next request.
  uint32_t landed;
  uint32_t nanoseconds;  // One more than LinkState::nanoseconds.
};

// A row and an expert that it has missed.
struct alignas(8) MissedPair {
  uint32_t expert : 10;
  uint32_t row_number : 22;  // From 1.
  float weight;
};

struct alignas(128) LayerReport {
  ReportHead head;
  DeviceProgress progress;
  ExpertCount chosen[kMaxExperts];  // With their rows.
  ReportHead forecast_head;
  ExpertCount forecast[kMaxExperts];  // With their votes.
};

struct alignas(8) MissResponse {
  uint32_t number;
  uint16_t fetches;
  uint16_t has_result;
};

// In host memory.
struct MissChannel {
  HostSignals signals;
  // The device writes these. The first is the last request whose inputs are there.
  alignas(128) uint32_t inputs_posted;
  LayerReport reports[kMostOpenRequests];  // By number, as a ring buffer.

  // The host writes these, for a request that awaits a response: first the fetches.
  alignas(128) MissResponse response;
  alignas(128) SlotUpdate fetches[kMaxExperts];
};

// In the device's memory. It starts out zeroed.
struct MissState {
  LinkState link;
  // The host copies these in. A request awaits a response if it misses more experts than this.
  int32_t most_unasked_misses;
  // Each follows its expert's bytes, and has arrived once no field is zero. The device clears it.
  SlotUpdate inbox[kMostUploads];

  // A back end's own.
  uint32_t arrivals;
  int fetch_count;
  Fetch fetches[kMostUploads + kMaxExperts];
};

// A guess at a later layer's routing, from the present layer's input.
struct RoutingForecast {
  float* logits = nullptr;  // [rows][experts], or null for no forecast. They are overwritten.
  Router router;            // That gave them. One that routes by the token needs none.

  YOKE_PORTABLE bool RanksByLogits() const {
    return router.selection.token_experts == nullptr && router.selection.bias == nullptr &&
           router.logit_bias == nullptr;
  }

  // The forecast has the experts with the largest keys. It ignores expert groups.
  YOKE_PORTABLE float KeyOf(RowPlace place, int expert, float logit) const {
    const ExpertSelection& selection = router.selection;
    if (selection.token_experts != nullptr) {
      const int64_t token =
          selection.tokens
              .tokens[int64_t{place.slot} * selection.tokens.slot_stride + place.position];
      for (int i = 0; i < router.rule.top_k; ++i) {
        if (selection.token_experts[token * router.rule.top_k + i] == expert) return 1;
      }
      return 0;
    }
    if (router.logit_bias != nullptr) logit += router.logit_bias[expert];
    if (selection.bias == nullptr) return logit;  // Every score rises with its logit.
    return rowwise::ScoreOf(router.rule.score, logit) + selection.bias[expert];
  }

  // A row's best guess comes true about twice as often as its last.
  YOKE_PORTABLE int VotesOf(int rank) const { return 2 * router.rule.top_k - rank; }
};

struct MissRequest {
  MissChannel* channel = nullptr;
  MissState* state = nullptr;
  // In host memory. The host needs them only if there are misses, and the device then waits for it.
  MissedPair* missed = nullptr;  // Up to one for each row's each expert.
  Rows inputs;                   // Normed.
  Rows outputs;                  // The host's part of each row's weighted sum.

  int first_held = 0;  // An expert outside this range is another rank's, and never a miss.
  int end_held = 0;
  int format = 0;  // Above 0, and equal for layers whose experts have the same shapes and types.
  bool always_asks = false;  // Whatever MissState::most_unasked_misses says.
  RoutingForecast forecast;

  YOKE_PORTABLE HostLink link() const { return {&channel->signals, &state->link, outputs}; }
  YOKE_PORTABLE LayerReport& ReportOf(uint32_t number) const {
    return channel->reports[number % kMostOpenRequests];
  }
  YOKE_PORTABLE bool Holds(int expert) const { return expert >= first_held && expert < end_held; }
};

YOKE_PORTABLE bool HasArrived(const SlotUpdate& update) {
  return update.fetch.from != nullptr && update.fetch.to != nullptr && update.entry != nullptr &&
         update.victim != nullptr && update.format != 0;
}

static_assert(sizeof(ReportHead) == 8 && sizeof(ExpertCount) == 4 && sizeof(MissedPair) == 8 &&
              kMaxExperts <= 1 << 10);

}  // namespace yoke
