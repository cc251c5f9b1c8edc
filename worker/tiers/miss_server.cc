#include "worker/tiers/miss_server.h"

#include <emmintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <tuple>

#include "common/affinity.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::vector<const ExpertHomes::Layer*> HeldLayers(const ExpertHomes& homes) {
  std::vector<const ExpertHomes::Layer*> layers;
  for (const ExpertHomes::Layer& layer : homes.layers()) {
    if (!layer.held.empty()) layers.push_back(&layer);
  }
  return layers;
}

int64_t MissedBytes(const v1::ExpertTraffic& traffic) {
  return traffic.hot_bytes() + traffic.cold_bytes() + traffic.file_bytes();
}

}  // namespace

MissServer::MissServer(const Parts& parts, std::unique_ptr<HostBackend> host, MissDivider divider,
                       int cpu)
    : parts_(parts),
      layers_(HeldLayers(parts_.homes)),
      host_(std::move(host)),
      divider_(divider),
      staggered_divider_(divider),
      warmer_(parts_.homes, parts_.cache, parts_.experts_per_row),
      rows_(parts_.homes.ids()),
      counts_(parts_.homes.ids()),
      is_hosted_(parts_.homes.ids()),
      thread_([this, cpu] {
        if (cpu >= 0) SetAllowedCpus({cpu}).IgnoreError();  // The pool's threads were allowed.
        while (std::optional<Pass> pass = passes_.Pop()) Serve(*pass);
      }) {}

MissServer::~MissServer() {
  Close();
  passes_.Close();
  thread_.join();
}

std::shared_future<v1::ExpertTraffic> MissServer::Expect(const Askers& askers,
                                                         const v1::ExpertTraffic& traffic,
                                                         StaggerChooser* chooser) {
  Pass pass{askers, traffic, chooser};
  std::shared_future<v1::ExpertTraffic> result = pass.done.get_future();
  passes_.Push(std::move(pass));
  return result;
}

bool MissServer::has_device_given_up() const {
  return std::ranges::any_of(parts_.boxes,
                             [](Mailbox& box) { return std::atomic_ref(box.gave_up).load() != 0; });
}

void MissServer::Close() {
  for (Mailbox& box : parts_.boxes) std::atomic_ref(box.closed).store(1);
}

std::span<Choice> MissServer::Choices(const Asker& asker) const {
  return {asker.mail.choices, size_t{1} * asker.rows * parts_.experts_per_row};
}

void MissServer::Serve(Pass& pass) {
  MissDivider& divider = pass.is_staggered() ? staggered_divider_ : divider_;
  Clock::time_point start = Clock::now();
  for (Line& line : lines_) line.layers_done = 0;
  for (size_t done = 0; done < pass.askers.size() * layers_.size(); ++done) {
    if (!pass.is_staggered()) warmer_.Warm(*layers_[done], parts_.boxes[0].asked, lines_[0].number);
    const std::optional<int> queue = AwaitQuestion(pass);
    if (!queue) break;
    if (done == 0) start = Clock::now();
    Handle({*layers_[lines_[*queue].layers_done++], pass.askers[*queue], *queue, divider}, pass);
  }
  if (pass.chooser != nullptr) {
    pass.chooser->Note(
        {pass.rows(), pass.is_staggered(), SecondsSince(start), MissedBytes(pass.traffic)});
  }
  warmer_.Forecast({});  // The last layer has no next.
  parts_.cache.EndPass();
  parts_.uses.Collect(counts_);
  pass.done.set_value(pass.traffic);
}

// Returns the queue that asks: either, since a device need not run them side by side. The device
// ends this wait by giving up, and the rank by closing.
std::optional<int> MissServer::AwaitQuestion(const Pass& pass) {
  constexpr int kPollsPerYield = 4096;
  for (int polls = 1;; ++polls) {
    for (int queue = static_cast<int>(pass.askers.size()) - 1; queue >= 0; --queue) {
      Line& line = lines_[queue];
      if (std::atomic_ref(parts_.boxes[queue].asked).load() != line.number + 1) continue;
      ++line.number;
      return queue;
    }
    _mm_pause();
    if (polls < kPollsPerYield) continue;
    if (has_device_given_up() || std::atomic_ref(parts_.boxes[0].closed).load() != 0) return {};
    std::this_thread::yield();
    polls = 0;
  }
}

void MissServer::Handle(const Question& question, Pass& pass) {
  const auto& [layer, asker, queue, divider] = question;
  TakeForecast(asker);
  FindMisses(question, pass);
  const int fetches = ChooseFetches(question);
  if (pass.is_staggered()) AddArrivingExperts(question);
  const double last_seconds = 1e-9 * std::atomic_ref(asker.mail.box->nanoseconds).load();
  Reply(question, fetches);
  parts_.homes.ReadAheadAfter(layer, asker.rows * parts_.experts_per_row);
  if (fetches < std::ssize(misses_)) Compute(question, fetches);

  Line& line = lines_[queue];
  if (last_seconds > 0) line.divider->NoteDevice(line.rows, line.fetched_bytes, last_seconds);
  line.divider = &divider;
  line.rows = asker.rows;
  line.fetched_bytes = fetches * layer.slot_bytes;
  pass.traffic.set_pcie_bytes(pass.traffic.pcie_bytes() + line.fetched_bytes);
}

// Padding comes last.
void MissServer::TakeForecast(Asker asker) {
  while (asker.rows > 0 && Choices(asker).back().expert < 0) --asker.rows;
  warmer_.Forecast({asker.forecast.data, size_t{1} * asker.rows * asker.forecast.width});
}

void MissServer::FindMisses(const Question& question, Pass& pass) {
  const ExpertHomes::Layer& layer = question.layer;
  ExpertCache& cache = parts_.cache;
  for (const int id : chosen_) rows_[id] = 0;
  for (const int id : misses_) is_hosted_[id] = false;
  chosen_.clear();
  misses_.clear();
  for (const Choice& choice : Choices(question.asker)) {
    const int id = layer.first_id + choice.expert;
    if (choice.expert >= 0 && rows_[id]++ == 0) chosen_.push_back(id);
  }
  cache.BeginLayer(question.queue);
  for (const int id : chosen_) {
    counts_[id] += rows_[id];
    const int expert = id - layer.first_id;
    if (expert < layer.held.begin || expert >= layer.held.end) continue;
    cache.Use(id, static_cast<float>(rows_[id]) / static_cast<float>(pass.rows()));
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
int MissServer::ChooseFetches(const Question& question) {
  const ExpertHomes::Layer& layer = question.layer;
  if (parts_.fetches_all) return static_cast<int>(misses_.size());
  const auto is_locked = [&](int id) { return parts_.homes.Locked(id) != nullptr; };
  std::ranges::sort(misses_, std::greater(), [&](int id) {
    return std::tuple(is_locked(id), rows_[id], -warmer_.WarmBytes(id), parts_.cache.Score(id));
  });
  const int promoted = Promote(layer) ? 1 : 0;
  demands_.clear();
  for (const int id : misses_) {
    demands_.push_back({rows_[id], static_cast<double>(warmer_.WarmBytes(id)) /
                                       static_cast<double>(layer.slot_bytes)});
  }
  const auto locked = static_cast<int>(std::ranges::count_if(misses_, is_locked));
  const int most = std::min(locked + promoted, parts_.cache.Room(layer.slot_bytes));
  return std::max(question.divider.Divide(demands_, most, layer.slot_bytes, question.asker.rows),
                  promoted);
}

// What the other queue is still fetching counts as a miss for the CPU. Waiting for it could be
// waiting for ever, on a device that runs one kernel at a time.
void MissServer::AddArrivingExperts(const Question& question) {
  const int other = 1 - question.queue;
  const Line& line = lines_[other];
  if (line.layers_done == 0 || std::atomic_ref(parts_.boxes[other].fetched).load() == line.number) {
    return;
  }
  for (const int id : line.fetched) {
    if (rows_[id] == 0) continue;
    misses_.push_back(id);
    demands_.push_back({rows_[id]});
  }
}

void MissServer::Reply(const Question& question, int fetches) {
  const ExpertHomes::Layer& layer = question.layer;
  Mailbox& box = *question.asker.mail.box;
  Line& line = lines_[question.queue];
  ExpertCache& cache = parts_.cache;
  for (int i = 0; i < fetches; ++i) {
    const int id = misses_[i];
    const std::byte* from = parts_.homes.Locked(id);
    if (from == nullptr) {
      std::byte* stage = parts_.staging[question.queue + i];
      parts_.homes.Copy({&id, 1}, {&stage, 1});
      from = stage;
    }
    box.placements[i] = {{from, cache.Admit(id)}, id - layer.first_id};
  }
  line.fetched.assign(misses_.begin(), misses_.begin() + fetches);
  for (const int id : std::span(misses_).subspan(fetches)) is_hosted_[id] = true;
  int count = fetches;
  for (const int id : chosen_) {
    if (std::ranges::find(line.fetched, id) != line.fetched.end()) continue;
    box.placements[count++] = {{nullptr, is_hosted_[id] ? nullptr : cache.Find(id)},
                               id - layer.first_id};
  }
  Answer answer = {.number = line.number, .placements = static_cast<uint16_t>(count)};
  answer.fetches = fetches;
  answer.host_computes = fetches < std::ssize(misses_) ? 1 : 0;
  std::atomic_ref(box.answer).store(answer, std::memory_order_release);
}

void MissServer::Compute(const Question& question, int fetches) {
  const auto& [layer, asker, queue, divider] = question;
  const Clock::time_point start = Clock::now();
  for (Choice& choice : Choices(asker)) {
    if (choice.expert >= 0 && !is_hosted_[layer.first_id + choice.expert]) choice.expert = -1;
  }
  const Routing routing = host_->RouteAs(Choices(asker), asker.mail.inputs,
                                         parts_.homes.layer_experts(), parts_.experts_per_row);
  MixExperts(*host_, {.rows = asker.rows}, routing, parts_.homes.Hosted(layer),
             {.rows = asker.mail.outputs, .keep = false});
  std::atomic_ref(asker.mail.box->computed).store(lines_[queue].number, std::memory_order_release);
  divider.NoteCpu(std::span(demands_).subspan(fetches), layer.slot_bytes, SecondsSince(start));
}

}  // namespace yoke
