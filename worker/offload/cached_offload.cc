// Offloading for a rank with an expert cache in VRAM. A pass either leaves each layer's misses to
// the miss server, or streams every absent expert.
#include <algorithm>
#include <utility>

#include "common/base/arithmetic.h"
#include "common/model/cache_layout.h"
#include "worker/offload/expert_streamer.h"
#include "worker/offload/miss_server.h"
#include "worker/runner/runner.h"

namespace yoke {
namespace {

// The threads that compute misses stay awake from one token to the next.
constexpr std::chrono::microseconds kSpin{2000};
// One core in so many is left to the threads that feed the GPU and serve the clients. Each layer
// waits for all of the spinning threads, so it stalls whenever another thread displaces one.
constexpr size_t kCoresPerSpareCore = 5;
// Staging buffers grow beyond the plan's only while they take a small part of the cache.
constexpr int64_t kSparePerAmpleStaging = 4;

static_assert(sizeof(MissChannel) <= CacheLayout::kChannelBytes &&
              sizeof(MissState) <= CacheLayout::kStateBytes &&
              sizeof(SlotUpdate) * kMostUploads <= CacheLayout::kOutboxBytes);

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

std::unique_ptr<UploadStream> MakeUploadStream(const OffloadSource& source) {
  std::unique_ptr<UploadStream> stream = source.backend.MakeUploadStream();
  return source.wrap_uploads ? source.wrap_uploads(std::move(stream)) : std::move(stream);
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
        request_(MakeRequest(source.model.hidden)),
        store_(std::move(store)),
        cache_(arena_, CacheableExperts(store_, source.model.experts_per_row)),
        streamer_(backend_, store_, table(), bounce_buffers_),
        uploader_(MakeUploadStream(source), store_,
                  {DedicatedStaging(), bounce_buffers_, At<SlotUpdate>(memory_.host, layout.outbox),
                   request_.state->inbox}),
        admitter_(store_, cache_, uploader_, table(),
                  source.rank.tiers().cache().pcie_bytes_per_second()),
        server_({request_,
                 source.model.experts_per_row,
                 {store_, cache_, uses_, table(), is_exact_, bounce_buffers_},
                 is_exact_ ? nullptr : &admitter_},
                std::move(host),
                {source.rank.tiers().cache().pcie_bytes_per_second(),
                 source.rank.tiers().cache().cores_bytes_per_second()},
                source.cpus[0]) {
    LoadResidents(source.loader);
    Fill();
  }

  ~CachedOffload() override {
    server_.link().Close();
    backend_.Finish().IgnoreError();  // The device must be done with this memory.
  }

  std::byte* BeginPass(v1::PromptPath path, int rows, int64_t loan_bytes) override {
    traffic_.Clear();
    is_streaming_ = path != v1::PROMPT_PATH_CPU;
    if (!is_streaming_) {
      BeginOnDemand(rows);
      return nullptr;
    }
    TakeOverCache();
    // The last pass's last fetch may still be reading a bounce buffer.
    if (std::exchange(last_served_, {}).valid() && is_exact_) backend_.Finish().IgnoreError();
    const Slots staging = path == v1::PROMPT_PATH_OWN ? DedicatedStaging() : Lend(rows, loan_bytes);
    streamer_.Begin(cache_, path == v1::PROMPT_PATH_SHARED, staging, traffic_);
    return arena_.data;
  }

  void Forecast(const Batch& batch, const Normed& input, const Router& router) override {
    if (is_streaming_ || batch.rows > CacheLayout::kMostForecastRows) return;
    forecast_ = {At<float>(memory_.device, layout_.forecast), router};
    if (router.selection.token_experts != nullptr) return;
    backend_.NormGemm(batch.rows, input, {&router.logits, 1},
                      {forecast_.logits, router.logits.rows});
  }

  void RunExperts(int index, const Batch& batch, const Normed& input, const Routing& routing,
                  Experts experts, const Sum& sum) override {
    const HostExpertStore::Layer& layer = store_.layers()[index];
    experts.slots = table() + layer.first_id;
    if (is_streaming_) return streamer_.RunExperts(batch, routing, experts, sum);
    MissRequest request = request_;
    request.first_held = layer.held.begin;
    request.end_held = layer.held.end;
    request.format = layer.format;
    request.always_asks = is_exact_ || batch.rows > kMaxVerifyRows;
    request.forecast = std::exchange(forecast_, {});
    backend_.RequestExperts(batch, input, routing, experts, request);
    RunMoe(backend_, batch, routing, experts, sum);
  }

  void AwaitExperts(const Batch& batch, const Sum& sum) override {
    if (is_streaming_) return;
    backend_.AddHostRows(batch.rows, request_.link(), {sum.rows, true, sum.scale});
  }

  void Reserve(std::span<std::byte> memory, bool is_reserved) override {
    TakeOverCache();
    cache_.Reserve(memory, is_reserved);
  }

  std::shared_future<v1::ExpertTraffic> EndPass() override {
    return is_streaming_ ? AtOnce(traffic_) : last_served_;
  }

  absl::Status status() const override {
    if (!server_.link().has_device_given_up()) return store_.status();
    return absl::DeadlineExceededError("the GPU stopped waiting for the CPU's experts");
  }

  void Abort() override { server_.link().Close(); }

 private:
  const std::byte** table() const { return At<const std::byte*>(memory_.device, layout_.table); }

  MissRequest MakeRequest(int hidden) const {
    std::fill_n(memory_.host.get(), layout_.inputs, std::byte{0});
    return {.channel = At<MissChannel>(memory_.host, layout_.channel),
            .state = At<MissState>(memory_.device, layout_.state),
            .missed = At<MissedPair>(memory_.host, layout_.missed),
            .inputs = {At<float>(memory_.host, layout_.inputs), hidden},
            .outputs = {At<float>(memory_.host, layout_.outputs), hidden}};
  }

  // Waits until the miss server is done with the cache, and no expert is on its way there. The
  // device gets a new table with the next pass.
  void TakeOverCache() {
    if (std::exchange(is_taken_over_, true)) return;
    last_served_.wait();
    if (admitter_.Cancel()) backend_.Clear(request_.state->inbox, sizeof(MissState::inbox));
  }

  void BeginOnDemand(int rows) {
    if (std::exchange(is_taken_over_, false)) {
      auto* copy = At<std::byte*>(memory_.host, layout_.table_copy);
      std::ranges::copy(cache_.places(), copy);
      backend_.CopyIn(static_cast<void*>(copy), static_cast<void*>(table()),
                      store_.ids() * int64_t{sizeof(void*)});
    }
    if (const int most = server_.most_unasked_misses(); most != most_unasked_misses_) {
      most_unasked_misses_ = most;
      backend_.CopyIn(&most, &request_.state->most_unasked_misses, sizeof(most));
    }
    last_served_ = server_.Expect(rows, traffic_);
  }

  Slots DedicatedStaging() const {
    return {memory_.device.get() + layout_.staging_buffers, layout_.slot_bytes,
            kStagingBuffers * layout_.staging_buffer_slots};
  }

  // Evicts the start of the arena for the loan, and for staging buffers after it, which it returns.
  // The admitter refills those slots in the background.
  Slots Lend(int rows, int64_t loan_bytes) {
    YOKE_CHECK(loan_bytes <= arena_.bytes);
    const int64_t spare_bytes = arena_.bytes - loan_bytes;
    int slots = layout_.BorrowedStagingSlots(rows, spare_bytes);
    // Half as many again, and the two buffers that fill during attention hold what all three would.
    const int ample = DivideUp(slots * kStagingBuffers, 2);
    if (kSparePerAmpleStaging * kStagingBuffers * ample * layout_.slot_bytes <= spare_bytes) {
      slots = ample;
    }
    const Slots staging = {arena_.data + loan_bytes, layout_.slot_bytes, kStagingBuffers * slots};
    cache_.Vacate(staging[staging.count] - arena_.data);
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

  // Reading the file would delay the start, so only experts in RAM fill the slots.
  void Fill() {
    std::vector<int> candidates = store_.ranking();
    std::erase_if(candidates, [&](int id) { return store_.TierOf(id) == Tier::kFile; });
    std::vector<std::vector<Fetch>> fetches(store_.layers().size());
    for (const int id : cache_.Refill(std::move(candidates))) {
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
  const MissRequest request_;  // Only its memory.
  HostExpertStore store_;
  ExpertCache cache_;
  ExpertStreamer streamer_;
  ExpertUploader uploader_;
  ExpertAdmitter admitter_;
  MissServer server_;

  bool is_taken_over_ = true;
  int most_unasked_misses_ = 0;  // As the device has it.
  bool is_streaming_ = false;
  RoutingForecast forecast_;  // For the next request.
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
  cpus.resize(cpus.size() - cpus.size() / kCoresPerSpareCore);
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
