// The device's side of kernels/miss_channel.h, which lets an expert cache run where there is no
// GPU.
#include <atomic>
#include <thread>

#include "kernels/cpu/cpu_ops.h"

namespace yoke::cpu {
namespace {

// Returns false if the host will not respond.
template <class Done>
bool AwaitHost(MissChannel& channel, const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kMissTimeout;
  while (!done()) {
    if (std::atomic_ref(channel.closed).load() != 0 ||
        std::chrono::steady_clock::now() > deadline) {
      std::atomic_ref(channel.gave_up).store(1);
      return false;
    }
    std::this_thread::yield();
  }
  return true;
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
  const int hidden = routing.input.width;
  std::copy_n(RowsOf(routing.input).data, batch.rows * hidden, request.inputs.data);
  std::copy_n(work_.At<Choice>(work_.layout.choices), batch.rows * routing.experts_per_row,
              request.choices);
  const uint32_t number = channel.requested + 1;
  std::atomic_ref(channel.requested).store(number);
  const auto responded = [&] {
    response_ = std::atomic_ref(channel.response).load();
    return response_.number == number;
  };
  if (!AwaitHost(channel, responded)) response_ = {.number = number};
  for (int i = 0; i < response_.placements; ++i) {
    const auto& [fetch, expert] = channel.placements[i];
    if (i < response_.fetches) FetchExperts({&fetch, 1}, experts, hidden);
    const_cast<const std::byte*&>(experts.slots[expert]) = fetch.to;
  }
  if (request.is_overlapped) std::atomic_ref(channel.fetched).store(number);
}

void CpuOps::AddHostExperts(int rows, const MissRequest& request, float scale, Rows sum) {
  const auto computed = [&] {
    return std::atomic_ref(request.channel->computed).load() == response_.number;
  };
  if (response_.host_computes == 0 || !AwaitHost(*request.channel, computed)) return;
  for (int i = 0; i < rows * sum.width; ++i) sum.data[i] += scale * request.outputs.data[i];
}

}  // namespace yoke::cpu
