#include "worker/tiers/miss_server.h"

#include <emmintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <tuple>

#include "common/affinity.h"

namespace yoke {

MissServer::MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissDivider divider,
                       int cpu)
    : parts_(parts),
      box_(*parts_.mail.box),
      host_(std::move(host)),
      divider_(divider),
      warmer_(parts_.homes, parts_.cache, parts_.experts_per_row),
      counts_(parts_.homes.ids()),
      thread_([this, cpu] {
        if (cpu >= 0) SetAllowedCpus({cpu}).IgnoreError();  // The pool's threads were allowed.
        while (std::optional<Pass> pass = passes_.Pop()) Serve(*pass);
      }) {}

MissServer::~MissServer() {
  Close();
  passes_.Close();
  thread_.join();
}

std::shared_future<v1::ExpertTraffic> MissServer::Expect(int rows,
                                                         const v1::ExpertTraffic& traffic) {
  Pass pass{rows, traffic};
  std::shared_future<v1::ExpertTraffic> result = pass.done.get_future();
  passes_.Push(std::move(pass));
  return result;
}

bool MissServer::has_device_given_up() const { return std::atomic_ref(box_.gave_up).load() != 0; }

void MissServer::Close() { std::atomic_ref(box_.closed).store(1); }

std::span<Choice> MissServer::Choices(int rows) const {
  return {parts_.mail.choices, size_t{1} * rows * parts_.experts_per_row};
}

void MissServer::Serve(Pass& pass) {
  for (const ExpertHomes::Layer& layer : parts_.homes.layers()) {
    if (layer.held.empty()) continue;
    warmer_.Warm(layer, box_.asked, number_);
    if (!AwaitQuestion()) break;
    if (pass.rows <= kMostWindowRows) TakeForecast(pass.rows);
    FindMisses(layer, pass);
    const int fetches = ChooseFetches(layer, pass.rows);
    const double last_seconds = 1e-9 * std::atomic_ref(box_.nanoseconds).load();
    Reply(layer, fetches);
    parts_.homes.ReadAheadAfter(layer, pass.rows * parts_.experts_per_row);
    if (fetches < std::ssize(misses_)) Compute(layer, pass.rows, fetches);

    if (last_seconds > 0) divider_.NoteDevice(last_rows_, last_fetched_bytes_, last_seconds);
    last_rows_ = pass.rows;
    last_fetched_bytes_ = fetches * layer.slot_bytes;
    pass.traffic.set_pcie_bytes(pass.traffic.pcie_bytes() + last_fetched_bytes_);
  }
  warmer_.Forecast({});  // The last layer has no next.
  parts_.cache.EndPass();
  parts_.uses.Collect(counts_);
  pass.done.set_value(pass.traffic);
}

// Padding comes last.
void MissServer::TakeForecast(int rows) {
  while (rows > 0 && Choices(rows).back().expert < 0) --rows;
  warmer_.Forecast({parts_.forecast.data, size_t{1} * rows * parts_.forecast.width});
}

// The device ends this wait by giving up, and the rank by closing.
bool MissServer::AwaitQuestion() {
  constexpr int kPollsPerYield = 4096;
  ++number_;
  for (int polls = 1; std::atomic_ref(box_.asked).load() != number_; ++polls) {
    _mm_pause();
    if (polls < kPollsPerYield) continue;
    if (has_device_given_up() || std::atomic_ref(box_.closed).load() != 0) return false;
    std::this_thread::yield();
    polls = 0;
  }
  return true;
}

void MissServer::FindMisses(const ExpertHomes::Layer& layer, Pass& pass) {
  ExpertCache& cache = parts_.cache;
  chosen_.clear();
  misses_.clear();
  for (const Choice& choice : Choices(pass.rows)) {
    const int id = layer.first_id + choice.expert;
    if (choice.expert >= 0 && counts_[id]++ == 0) chosen_.push_back(id);
  }
  cache.BeginLayer();
  for (const int id : chosen_) {
    const int expert = id - layer.first_id;
    if (expert < layer.held.begin || expert >= layer.held.end) continue;
    cache.Use(id, static_cast<float>(counts_[id]) / static_cast<float>(pass.rows));
    const bool hits = cache.Find(id) != nullptr;
    CountBytes(hits ? Tier::kVram : parts_.homes.TierOf(id), layer.slot_bytes, pass.traffic);
    if (!hits) misses_.push_back(id);
  }
}

// Puts first the best miss that is not page-locked, if it recurs so often that a slot is worth the
// extra copy.
bool MissServer::Promote(const ExpertHomes::Layer& layer) {
  constexpr float kRecurring = 0.25F;
  const auto merit = [&](int id) {
    return parts_.homes.Locked(id) == nullptr ? parts_.cache.Score(id) : 0;
  };
  const auto best = std::ranges::max_element(misses_, {}, merit);
  if (best == misses_.end() || merit(*best) < kRecurring ||
      parts_.cache.Room(layer.slot_bytes) == 0)
    return false;
  std::rotate(misses_.begin(), best, best + 1);
  return true;
}

// Puts those to fetch first: the busiest, the coldest, and the most likely to be needed again.
int MissServer::ChooseFetches(const ExpertHomes::Layer& layer, int rows) {
  if (parts_.fetches_all) return static_cast<int>(misses_.size());
  const auto is_locked = [&](int id) { return parts_.homes.Locked(id) != nullptr; };
  std::ranges::sort(misses_, std::greater(), [&](int id) {
    return std::tuple(is_locked(id), counts_[id], -warmer_.WarmBytes(id), parts_.cache.Score(id));
  });
  const int promoted = Promote(layer) ? 1 : 0;
  demands_.clear();
  for (const int id : misses_) {
    demands_.push_back({counts_[id], static_cast<double>(warmer_.WarmBytes(id)) /
                                         static_cast<double>(layer.slot_bytes)});
  }
  const auto locked = static_cast<int>(std::ranges::count_if(misses_, is_locked));
  const int most = std::min(locked + promoted, parts_.cache.Room(layer.slot_bytes));
  return std::max(divider_.Divide(demands_, most, layer.slot_bytes, rows), promoted);
}

void MissServer::Reply(const ExpertHomes::Layer& layer, int fetches) {
  ExpertCache& cache = parts_.cache;
  for (int i = 0; i < fetches; ++i) {
    const int id = misses_[i];
    const std::byte* from = parts_.homes.Locked(id);
    if (from == nullptr) {
      std::byte* stage = parts_.staging[i];
      parts_.homes.Copy({&id, 1}, {&stage, 1});
      from = stage;
    }
    box_.placements[i] = {{from, cache.Admit(id)}, id - layer.first_id};
  }
  const std::span<const int> fetched = std::span(misses_).first(fetches);
  int count = fetches;
  for (const int id : chosen_) {
    if (std::ranges::find(fetched, id) != fetched.end()) continue;
    box_.placements[count++] = {{nullptr, cache.Find(id)}, id - layer.first_id};
  }
  Answer answer = {.number = number_, .placements = static_cast<uint16_t>(count)};
  answer.fetches = fetches;
  answer.host_computes = fetches < std::ssize(misses_) ? 1 : 0;
  std::atomic_ref(box_.answer).store(answer, std::memory_order_release);
}

void MissServer::Compute(const ExpertHomes::Layer& layer, int rows, int fetches) {
  const auto start = std::chrono::steady_clock::now();
  for (Choice& choice : Choices(rows)) {
    const bool is_left = choice.expert >= layer.held.begin && choice.expert < layer.held.end &&
                         parts_.cache.Find(layer.first_id + choice.expert) == nullptr;
    if (!is_left) choice.expert = -1;
  }
  const Routing routing = host_->RouteAs(Choices(rows), parts_.mail.inputs,
                                         parts_.homes.layer_experts(), parts_.experts_per_row);
  MixExperts(*host_, {.rows = rows}, routing, parts_.homes.Hosted(layer),
             {.rows = parts_.mail.outputs, .keep = false});
  std::atomic_ref(box_.computed).store(number_, std::memory_order_release);

  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  divider_.NoteCpu(std::span(demands_).subspan(fetches), layer.slot_bytes, elapsed.count());
}

}  // namespace yoke
