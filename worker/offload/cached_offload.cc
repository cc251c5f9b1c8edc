// Offloading for a rank with an expert cache in VRAM. A pass either requests each layer's experts
// on demand from the miss server, or streams every absent expert.
#include <algorithm>
#include <utility>

#include "common/model/cache_layout.h"
#include "worker/offload/expert_streamer.h"
#include "worker/offload/miss_server.h"
#include "worker/runner/runner.h"

namespace yoke {
namespace {

// The threads that compute misses stay awake from one token to the next.
constexpr std::chrono::milliseconds kSpin{2};
// With this many cores, RAM is the limit, and one is left to the threads that feed the GPU.
constexpr size_t kAmpleCores = 8;

struct Memory {
  Buffer slots;  // The cache's evictable slots, then the resident experts'.
  Buffer device;
  Buffer host;
};

std::vector<ExpertCache::Expert> CacheableExperts(const HostExpertStore& store,
                                                  int experts_per_row) {
  std::vector<ExpertCache::Expert> experts(store.ids());
  for (const int id : store.ranking()) {
    if (store.TierOf(id) == Tier::kVram) continue;
    experts[id] = {store.LayerOf(id).slot_bytes,
                   store.popularity()[id] * static_cast<float>(experts_per_row)};
  }
  return experts;
}

class CachedOffload final : public ExpertOffload {
 public:
  CachedOffload(const OffloadSource& source, const CacheLayout& layout, Memory memory,
                HostExpertStore store, std::unique_ptr<HostBackend> host)
      : backend_(source.backend),
        layout_(layout),
        is_exact_(source.plan.exact()),
        memory_(std::move(memory)),
        arena_{memory_.slots.get(), source.rank.tiers().cache().bytes(), layout.least_slots,
               source.rank.tiers().cache().most_slots(), source.free_kv_memory},
        bounce_buffers_{memory_.host.get() + layout.bounce_buffers, layout.slot_bytes,
                        layout.bounce_slots},
        channels_(new(memory_.host.get() + layout.miss_channels) MissChannel[kComputeStreams](),
                  kComputeStreams),
        experts_per_row_(source.model.experts_per_row),
        store_(std::move(store)),
        cache_(arena_, CacheableExperts(store_, source.model.experts_per_row)),
        streamer_(backend_, store_, tables(), bounce_buffers_),
        tuner_(source.rank.tiers().cache().pcie_bytes_per_second() +
               source.rank.tiers().cache().cores_bytes_per_second()),
        server_({channels_, experts_per_row_, {store_, cache_, uses_, is_exact_, bounce_buffers_}},
                std::move(host),
                {source.rank.tiers().cache().pcie_bytes_per_second(),
                 source.rank.tiers().cache().cores_bytes_per_second()},
                source.cpus[0]) {
    LoadResidents(source.loader);
    Refill();
  }

  ~CachedOffload() override {
    server_.Close();
    backend_.Finish().IgnoreError();  // The device must be done with this memory.
  }

  std::byte* BeginPass(v1::PromptPath path, int rows, int64_t loan_bytes) override {
    if (path == v1::PROMPT_PATH_CPU) {
      BeginOnDemand(rows, false, nullptr);
      return nullptr;
    }
    traffic_.Clear();
    is_streaming_ = true;
    if (last_served_.valid()) {
      last_served_.wait();
      backend_.Finish().IgnoreError();  // Its last fetch may still be reading a bounce buffer.
    }
    last_served_ = {};
    const Slots staging = path == v1::PROMPT_PATH_OWN ? DedicatedStaging() : Lend(rows, loan_bytes);
    streamer_.Begin(cache_, path == v1::PROMPT_PATH_SHARED, staging, traffic_);
    return arena_.data;
  }

  bool BeginVerifyBatch(int rows) override {
    const bool is_overlapped = tuner_.Choose(rows);
    BeginOnDemand(rows, is_overlapped, &tuner_);
    return is_overlapped;
  }

  void BeginOverlappedBatch(int rows) override { BeginOnDemand(rows, true, nullptr); }
  void UseStream(int stream) override { stream_ = stream; }

  Rows forecast() const override {
    return is_streaming_ ? Rows() : micro_batches_[stream_].forecast;
  }

  void RunExperts(int index, const Batch& batch, const Normed& input, const Routing& routing,
                  Experts experts, const Sum& sum) override {
    const HostExpertStore::Layer& layer = store_.layers()[index];
    experts.slots = tables() + int64_t{stream_} * store_.ids() + layer.first_id;
    if (is_streaming_) return streamer_.RunExperts(batch, routing, experts, sum);
    backend_.RequestExperts(batch, input, routing, experts, micro_batches_[stream_].request);
    RunMoe(backend_, batch, routing, experts, sum);
  }

  void AwaitExperts(const Batch& batch, const Sum& sum) override {
    if (!is_streaming_)
      backend_.AddHostExperts(batch.rows, micro_batches_[stream_].request, sum.scale, sum.rows);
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

  MissRequest RequestOf(int stream, int64_t first_row, bool is_overlapped) const {
    const auto rows_at = [&](int64_t offset_bytes) {
      return Rows{At<float>(memory_.host, offset_bytes) + first_row * store_.hidden(),
                  store_.hidden()};
    };
    return {&channels_[stream],
            At<Choice>(memory_.host, layout_.choices) + first_row * experts_per_row_,
            rows_at(layout_.inputs), rows_at(layout_.outputs), is_overlapped};
  }

  // Overlapped micro-batches leave the CPU no time to prefetch.
  void BeginOnDemand(int rows, bool is_overlapped, OverlapTuner* tuner) {
    traffic_.Clear();
    is_streaming_ = false;
    if (std::exchange(is_lent_, false)) Refill();
    if (is_overlapped) {
      micro_batches_ = {{rows / 2, RequestOf(0, 0, true)},
                        {rows / 2, RequestOf(1, rows / 2, true)}};
    } else {
      const Rows forecast = {At<float>(memory_.host, layout_.forecast), store_.layer_experts()};
      micro_batches_ = {
          {rows, RequestOf(0, 0, false), is_exact_ || rows > kMaxVerifyRows ? Rows() : forecast}};
    }
    last_served_ = server_.Expect(micro_batches_, traffic_, tuner);
  }

  Slots DedicatedStaging() const {
    return {memory_.device.get() + layout_.staging_buffers, layout_.slot_bytes,
            kStagingBuffers * layout_.staging_buffer_slots};
  }

  // Evicts the start of the arena for the loan, and for staging buffers after it, which it returns.
  Slots Lend(int rows, int64_t loan_bytes) {
    YOKE_CHECK(loan_bytes <= arena_.bytes);
    const Slots staging = {
        arena_.data + loan_bytes, layout_.slot_bytes,
        kStagingBuffers * layout_.BorrowedStagingSlots(rows, arena_.bytes - loan_bytes)};
    cache_.Vacate(staging[staging.count] - arena_.data);
    is_lent_ = true;
    backend_.Clear(arena_.data, loan_bytes);
    return staging.count > 0 ? staging : DedicatedStaging();
  }

  void LoadResidents(WeightLoader& loader) {
    std::byte* slot = arena_.data + arena_.bytes;
    for (int id = 0; id < store_.ids(); ++id) {
      if (store_.TierOf(id) != Tier::kVram) continue;
      store_.LoadSlot(backend_, id, slot);
      cache_.Pin(id, slot);
      slot += store_.LayerOf(id).slot_bytes;
      loader.NoteLoaded(store_.LayerOf(id).slot_bytes);
    }
  }

  // Reading the file would stall decoding, so only experts in RAM refill the slots.
  void Refill() {
    std::vector<int> candidates = store_.ranking();
    std::erase_if(candidates, [&](int id) { return store_.TierOf(id) == Tier::kFile; });
    std::vector<std::vector<Fetch>> fetches(store_.layers().size());
    for (const int id : cache_.Refill(std::move(candidates))) {
      traffic_.set_pcie_bytes(traffic_.pcie_bytes() + store_.LayerOf(id).slot_bytes);
      if (const std::byte* from = store_.Locked(id)) {
        fetches[id / store_.layer_experts()].push_back({from, cache_.Find(id)});
      } else {
        store_.LoadSlot(backend_, id, cache_.Find(id));
      }
    }
    for (size_t layer = 0; layer < fetches.size(); ++layer) {
      if (fetches[layer].empty()) continue;
      backend_.FetchExperts(fetches[layer], store_.layers()[layer].shape, store_.hidden());
    }
  }

  Backend& backend_;
  const CacheLayout layout_;
  const bool is_exact_;
  const Memory memory_;
  const ExpertCache::Arena arena_;
  const Slots bounce_buffers_;
  const std::span<MissChannel, kComputeStreams> channels_;
  const int experts_per_row_;
  const HostExpertStore store_;
  ExpertCache cache_;
  ExpertStreamer streamer_;
  OverlapTuner tuner_;
  MissServer server_;

  bool is_lent_ = false;  // Slots stay empty until a pass wants them, as more chunks may follow.
  bool is_streaming_ = false;
  MissServer::MicroBatches micro_batches_;
  int stream_ = 0;
  v1::ExpertTraffic traffic_;
  std::shared_future<v1::ExpertTraffic> last_served_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertOffload>> LoadCachedOffload(const OffloadSource& source) {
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
  cpus[0] = -1;  // That core is the miss server's, and not this thread's.
  ASSIGN_OR_RETURN(
      const std::shared_ptr<cpu::ThreadPool> threads,
      cpu::ThreadPool::Create(cpus, source.rank.gpu() >= 0 ? kSpin : cpu::ThreadPool::kUsualSpin));
  std::unique_ptr<HostBackend> host = MakeHostBackend(threads);
  RETURN_IF_ERROR(host->Reserve(layout.host_limits));
  ASSIGN_OR_RETURN(HostExpertStore store, HostExpertStore::Load(source, threads));
  return std::make_unique<CachedOffload>(source, layout, std::move(memory), std::move(store),
                                         std::move(host));
}

}  // namespace yoke
