#include "worker/tiers/miss_server.h"

#include <emmintrin.h>

#include <algorithm>
#include <atomic>

#include "common/base/affinity.h"

namespace yoke {
namespace {

using Seconds = std::chrono::duration<double>;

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
    : boxes_(parts.boxes),
      experts_per_row_(parts.experts_per_row),
      homes_(parts.placing.homes),
      layers_(HeldLayers(homes_)),
      host_(std::move(host)),
      placer_(parts.placing),
      divider_(divider),
      staggered_divider_(divider),
      warmer_(homes_, parts.placing.cache, experts_per_row_),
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
  return std::ranges::any_of(boxes_,
                             [](Mailbox& box) { return std::atomic_ref(box.gave_up).load() != 0; });
}

void MissServer::Close() {
  for (Mailbox& box : boxes_) std::atomic_ref(box.closed).store(1);
}

std::span<Choice> MissServer::Choices(const Asker& asker) const {
  return {asker.mail.choices, size_t{1} * asker.rows * experts_per_row_};
}

void MissServer::Serve(Pass& pass) {
  const size_t expected = pass.askers.size() * layers_.size();
  for (Line& line : lines_) line.questions = 0;
  while (lines_[0].questions + lines_[1].questions < expected) {
    if (!pass.is_staggered()) {
      warmer_.Warm(*layers_[lines_[0].questions], boxes_[0].asked, lines_[0].number);
    }
    if (!AwaitQuestion(pass)) break;
    while (lines_[0].awaits_cpu || lines_[1].awaits_cpu)
      Compute(pass, lines_[0].awaits_cpu ? 0 : 1);
  }
  if (pass.chooser != nullptr) {
    pass.chooser->Note({pass.rows(), pass.is_staggered(),
                        Seconds(Clock::now() - pass.start).count(), MissedBytes(pass.traffic)});
  }
  warmer_.Forecast({});  // The last layer has no next.
  placer_.EndPass();
  pass.done.set_value(pass.traffic);
}

// Either queue may ask, since a device need not run them side by side. The device ends this wait by
// giving up, and the rank by closing.
bool MissServer::AwaitQuestion(Pass& pass) {
  constexpr int kPollsPerYield = 4096;
  for (int polls = 1; !(pass.is_staggered() && AnswerIfAsked(pass, 1)) && !AnswerIfAsked(pass, 0);
       ++polls) {
    _mm_pause();
    if (polls < kPollsPerYield) continue;
    if (has_device_given_up() || std::atomic_ref(boxes_[0].closed).load() != 0) return false;
    std::this_thread::yield();
    polls = 0;
  }
  return true;
}

bool MissServer::AnswerIfAsked(Pass& pass, int queue) {
  const Line& line = lines_[queue];
  // A device that has given up runs on without waiting.
  if (std::atomic_ref(boxes_[queue].asked).load() != line.number + 1 ||
      line.questions == layers_.size())
    return false;
  if (lines_[0].questions + lines_[1].questions == 0) pass.start = Clock::now();
  Reply(pass, queue);
  return true;
}

void MissServer::Reply(Pass& pass, int queue) {
  const Asker& asker = pass.askers[queue];
  Mailbox& box = boxes_[queue];
  Line& line = lines_[queue];
  if (const uint32_t nanoseconds = std::atomic_ref(box.nanoseconds).load();
      nanoseconds > 0 && line.layer != nullptr) {
    line.divider->NoteDevice(line.rows, std::ssize(line.division.fetched) * line.layer->slot_bytes,
                             1e-9 * nanoseconds);
  }
  ++line.number;
  line.layer = layers_[line.questions++];
  line.rows = asker.rows;
  line.divider = pass.is_staggered() ? &staggered_divider_ : &divider_;
  TakeForecast(asker);
  std::optional<double> busy_seconds;
  if (computing_until_)
    busy_seconds = std::max(Seconds(*computing_until_ - Clock::now()).count(), 0.0);
  placer_.Place({*line.layer, Choices(asker), asker.rows, pass.rows(), queue, *line.divider,
                 warmer_, busy_seconds, Arriving(1 - queue)},
                box.placements, line.division, pass.traffic);
  line.awaits_cpu = !line.division.hosted.empty();

  Answer answer = {.number = line.number,
                   .placements = static_cast<uint16_t>(line.division.placements)};
  answer.fetches = line.division.fetched.size();
  answer.host_computes = line.awaits_cpu ? 1 : 0;
  std::atomic_ref(box.answer).store(answer, std::memory_order_release);
  homes_.ReadAheadAfter(*line.layer, asker.rows * experts_per_row_);
}

// Padding comes last.
void MissServer::TakeForecast(Asker asker) {
  while (asker.rows > 0 && Choices(asker).back().expert < 0) --asker.rows;
  warmer_.Forecast({asker.forecast.data, size_t{1} * asker.rows * asker.forecast.width});
}

std::span<const int> MissServer::Arriving(int queue) const {
  const Line& line = lines_[queue];
  const bool has_fetched =
      line.questions == 0 || std::atomic_ref(boxes_[queue].fetched).load() == line.number;
  return has_fetched ? std::span<const int>() : line.division.fetched;
}

// The other half is answered meanwhile, once the bus is free: sharing it would delay both.
void MissServer::Compute(Pass& pass, int queue) {
  const Asker& asker = pass.askers[queue];
  Line& line = lines_[queue];
  const std::span<const MissDivider::Miss> misses = line.division.hosted;
  const Clock::time_point start = Clock::now();
  computing_until_ = start + std::chrono::duration_cast<Clock::duration>(
                                 Seconds(line.divider->CpuSeconds(misses, line.layer->slot_bytes)));
  const auto answer_other = [&] {
    if (Arriving(queue).empty()) AnswerIfAsked(pass, 1 - queue);
  };
  if (pass.is_staggered()) homes_.threads().SetErrand(std::ref(answer_other));
  const Routing routing =
      host_->RouteAs(Choices(asker), asker.mail.inputs, homes_.layer_experts(), experts_per_row_);
  MixExperts(*host_, {.rows = asker.rows}, routing, homes_.Hosted(*line.layer),
             {.rows = asker.mail.outputs, .keep = false});
  std::atomic_ref(boxes_[queue].computed).store(line.number, std::memory_order_release);
  homes_.threads().SetErrand(nullptr);
  computing_until_.reset();
  line.awaits_cpu = false;
  line.divider->NoteCpu(misses, line.layer->slot_bytes, Seconds(Clock::now() - start).count());
}

}  // namespace yoke
