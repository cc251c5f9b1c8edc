// The tiers of a rank with an expert cache. A pass either asks the miss server about each layer, or
// streams every absent expert.
#include <algorithm>
#include <utility>

#include "common/model/cache_layout.h"
#include "worker/runner/runner.h"
#include "worker/tiers/miss_server.h"
#include "worker/tiers/streamer.h"

namespace yoke {
namespace {

// The threads that compute misses stay awake from one token to the next.
constexpr std::chrono::milliseconds kSpin{2};
// With this many cores, RAM is the limit, and one is left to the threads that feed the GPU.
constexpr size_t kAmpleCores = 8;

struct Memory {
  Buffer slots;  // Those that change hands, then the resident ones.
  Buffer device;
  Buffer host;
};

std::vector<ExpertCache::Expert> CacheableExperts(const ExpertHomes& homes, int experts_per_row) {
  std::vector<ExpertCache::Expert> experts(homes.ids());
  for (const int id : homes.ranking()) {
    if (homes.TierOf(id) == Tier::kVram) continue;
    experts[id] = {homes.LayerOf(id).slot_bytes,
                   homes.popularity()[id] * static_cast<float>(experts_per_row)};
  }
  return experts;
}

class CachedTiers final : public ExpertTiers {
 public:
  CachedTiers(const TierSource& source, const CacheLayout& layout, Memory memory, ExpertHomes homes,
              std::unique_ptr<HostBackend> host)
      : backend_(source.backend),
        layout_(layout),
        is_exact_(source.plan.exact()),
        memory_(std::move(memory)),
        arena_{memory_.slots.get(), source.rank.tiers().cache().bytes(), layout.least_slots,
               source.rank.tiers().cache().most_slots(), source.annex},
        staging_{memory_.host.get() + layout.staging, layout.slot_bytes, layout.staging_slots},
        boxes_(new(memory_.host.get() + layout.mailboxes) Mailbox[kQueues](), kQueues),
        experts_per_row_(source.model.experts_per_row),
        homes_(std::move(homes)),
        cache_(arena_, CacheableExperts(homes_, source.model.experts_per_row)),
        streamer_(backend_, homes_, tables(), staging_),
        chooser_(source.rank.tiers().cache().pcie_bytes_per_second() +
                 source.rank.tiers().cache().cores_bytes_per_second()),
        server_({boxes_, experts_per_row_, {homes_, cache_, uses_, is_exact_, staging_}},
                std::move(host),
                {source.rank.tiers().cache().pcie_bytes_per_second(),
                 source.rank.tiers().cache().cores_bytes_per_second()},
                source.cpus[0]) {
    LoadResidents(source.loader);
    Refill();
  }

  ~CachedTiers() override {
    server_.Close();
    backend_.Finish().IgnoreError();  // The device must be done with this memory.
  }

  std::byte* BeginPass(v1::PromptPath path, int rows, int64_t loan_bytes) override {
    if (path == v1::PROMPT_PATH_CPU) {
      BeginAsking(rows, false, nullptr);
      return nullptr;
    }
    traffic_.Clear();
    is_streaming_ = true;
    if (last_served_.valid()) {
      last_served_.wait();
      backend_.Finish().IgnoreError();  // Its last fetch may still be reading the staging.
    }
    last_served_ = {};
    const Slots bays = path == v1::PROMPT_PATH_OWN ? OwnBays() : Lend(rows, loan_bytes);
    streamer_.Begin(cache_, path == v1::PROMPT_PATH_SHARED, bays, traffic_);
    return arena_.data;
  }

  bool BeginWindow(int rows) override {
    const bool is_staggered = chooser_.Choose(rows);
    BeginAsking(rows, is_staggered, &chooser_);
    return is_staggered;
  }

  void BeginStaggeredWindow(int rows) override { BeginAsking(rows, true, nullptr); }
  void UseQueue(int queue) override { queue_ = queue; }

  Rows forecast() const override { return is_streaming_ ? Rows() : askers_[queue_].forecast; }

  void Mix(int index, const Batch& batch, const Normed& input, const Routing& routing,
           Experts experts, const Sum& sum) override {
    const ExpertHomes::Layer& layer = homes_.layers()[index];
    experts.slots = tables() + int64_t{queue_} * homes_.ids() + layer.first_id;
    if (is_streaming_) return streamer_.Mix(batch, routing, experts, sum);
    backend_.AskForExperts(batch, input, routing, experts, askers_[queue_].mail);
    MixExperts(backend_, batch, routing, experts, sum);
  }

  void FinishMix(const Batch& batch, const Sum& sum) override {
    if (!is_streaming_)
      backend_.AddHostExperts(batch.rows, askers_[queue_].mail, sum.scale, sum.rows);
  }

  void Reserve(std::span<std::byte> memory, bool is_reserved) override {
    if (last_served_.valid()) last_served_.wait();
    cache_.Reserve(memory, is_reserved);
  }

  std::shared_future<v1::ExpertTraffic> EndPass() override {
    return is_streaming_ ? AtOnce(traffic_) : last_served_;
  }

  absl::Status status() const override {
    if (!server_.has_device_given_up()) return absl::OkStatus();
    return absl::DeadlineExceededError("the GPU stopped waiting for the CPU's experts");
  }

  void Abort() override { server_.Close(); }

 private:
  const std::byte** tables() const { return At<const std::byte*>(memory_.device, layout_.tables); }

  Mail MailOf(int queue, int64_t first_row, bool is_staggered) const {
    const auto rows_at = [&](int64_t offset_bytes) {
      return Rows{At<float>(memory_.host, offset_bytes) + first_row * homes_.hidden(),
                  homes_.hidden()};
    };
    return {&boxes_[queue],
            At<Choice>(memory_.host, layout_.choices) + first_row * experts_per_row_,
            rows_at(layout_.inputs), rows_at(layout_.outputs), is_staggered};
  }

  // Staggered halves leave the cores no time to act on a forecast.
  void BeginAsking(int rows, bool is_staggered, StaggerChooser* chooser) {
    traffic_.Clear();
    is_streaming_ = false;
    if (std::exchange(is_lent_, false)) Refill();
    if (is_staggered) {
      askers_ = {{rows / 2, MailOf(0, 0, true)}, {rows / 2, MailOf(1, rows / 2, true)}};
    } else {
      const Rows forecast = {At<float>(memory_.host, layout_.forecast), homes_.layer_experts()};
      askers_ = {
          {rows, MailOf(0, 0, false), is_exact_ || rows > kMostWindowRows ? Rows() : forecast}};
    }
    last_served_ = server_.Expect(askers_, traffic_, chooser);
  }

  Slots OwnBays() const {
    return {memory_.device.get() + layout_.bays, layout_.slot_bytes, kBays * layout_.bay_slots};
  }

  // Empties the start of the arena for the loan, and for bays after it, which it returns.
  Slots Lend(int rows, int64_t loan_bytes) {
    YOKE_CHECK(loan_bytes <= arena_.bytes);
    const Slots bays = {arena_.data + loan_bytes, layout_.slot_bytes,
                        kBays * layout_.BorrowedBaySlots(rows, arena_.bytes - loan_bytes)};
    cache_.Vacate(bays[bays.count] - arena_.data);
    is_lent_ = true;
    backend_.Clear(arena_.data, loan_bytes);
    return bays.count > 0 ? bays : OwnBays();
  }

  void LoadResidents(WeightLoader& loader) {
    std::byte* slot = arena_.data + arena_.bytes;
    for (int id = 0; id < homes_.ids(); ++id) {
      if (homes_.TierOf(id) != Tier::kVram) continue;
      homes_.LoadSlot(backend_, id, slot);
      cache_.Pin(id, slot);
      slot += homes_.LayerOf(id).slot_bytes;
      loader.NoteLoaded(homes_.LayerOf(id).slot_bytes);
    }
  }

  // Slots are left empty sooner than the file is read for them.
  void Refill() {
    std::vector<int> candidates = homes_.ranking();
    std::erase_if(candidates, [&](int id) { return homes_.TierOf(id) == Tier::kFile; });
    std::vector<std::vector<Fetch>> fetches(homes_.layers().size());
    for (const int id : cache_.Refill(std::move(candidates))) {
      traffic_.set_pcie_bytes(traffic_.pcie_bytes() + homes_.LayerOf(id).slot_bytes);
      if (const std::byte* from = homes_.Locked(id)) {
        fetches[id / homes_.layer_experts()].push_back({from, cache_.Find(id)});
      } else {
        homes_.LoadSlot(backend_, id, cache_.Find(id));
      }
    }
    for (size_t layer = 0; layer < fetches.size(); ++layer) {
      if (fetches[layer].empty()) continue;
      backend_.FetchExperts(fetches[layer], homes_.layers()[layer].shape, homes_.hidden());
    }
  }

  Backend& backend_;
  const CacheLayout layout_;
  const bool is_exact_;
  const Memory memory_;
  const ExpertCache::Arena arena_;
  const Slots staging_;
  const std::span<Mailbox, kQueues> boxes_;
  const int experts_per_row_;
  const ExpertHomes homes_;
  ExpertCache cache_;
  Streamer streamer_;
  StaggerChooser chooser_;
  MissServer server_;

  bool is_lent_ = false;  // Slots stay empty until a pass wants them, as more chunks may follow.
  bool is_streaming_ = false;
  MissServer::Askers askers_;
  int queue_ = 0;
  v1::ExpertTraffic traffic_;
  std::shared_future<v1::ExpertTraffic> last_served_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertTiers>> LoadCachedTiers(const TierSource& source) {
  const v1::ExpertCache& sizes = source.rank.tiers().cache();
  const CacheLayout layout = LayOutCache(source.layout, source.plan);
  if (sizes.bytes() <
      std::max(layout.least_bytes, LayOutLoan(source.layout, source.plan.step_rows()).bytes)) {
    return absl::InvalidArgumentError("the plan's expert cache is too small for its steps");
  }
  Memory memory;
  ASSIGN_OR_RETURN(memory.slots, source.backend.Allocate(sizes.bytes() + sizes.resident_bytes()));
  ASSIGN_OR_RETURN(memory.device, source.backend.Allocate(layout.device_bytes));
  ASSIGN_OR_RETURN(memory.host, source.backend.AllocateHost(layout.host_bytes));

  std::vector<int> cpus = source.cpus;
  if (cpus.size() >= kAmpleCores) cpus.pop_back();
  cpus[0] = -1;  // That is the server's, and not this thread's.
  ASSIGN_OR_RETURN(
      const std::shared_ptr<cpu::ThreadPool> threads,
      cpu::ThreadPool::Create(cpus, source.rank.gpu() >= 0 ? kSpin : cpu::ThreadPool::kUsualSpin));
  std::unique_ptr<HostBackend> host = MakeHostBackend(threads);
  RETURN_IF_ERROR(host->Reserve(layout.host_limits));
  ASSIGN_OR_RETURN(ExpertHomes homes, ExpertHomes::Load(source, threads));
  return std::make_unique<CachedTiers>(source, layout, std::move(memory), std::move(homes),
                                       std::move(host));
}

}  // namespace yoke
