// The device's side of kernels/mailbox.h, which lets an expert cache run where there is no GPU.
#include <atomic>
#include <thread>

#include "kernels/cpu/cpu_ops.h"

namespace yoke::cpu {
namespace {

// Returns false if the host will not answer.
template <class Done>
bool AwaitHost(Mailbox& box, const Done& done) {
  const auto deadline = std::chrono::steady_clock::now() + kMailTimeout;
  while (!done()) {
    if (std::atomic_ref(box.closed).load() != 0 || std::chrono::steady_clock::now() > deadline) {
      std::atomic_ref(box.gave_up).store(1);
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

void CpuOps::AskForExperts(const Batch& batch, const Normed& /*input*/, const Routing& routing,
                           const Experts& experts, const Mail& mail) {
  Mailbox& box = *mail.box;
  const int hidden = routing.input.width;
  std::copy_n(RowsOf(routing.input).data, batch.rows * hidden, mail.inputs.data);
  std::copy_n(work_.At<Choice>(work_.layout.choices), batch.rows * routing.experts_per_row,
              mail.choices);
  const uint32_t number = box.asked + 1;
  std::atomic_ref(box.asked).store(number);
  const auto answered = [&] {
    answer_ = std::atomic_ref(box.answer).load();
    return answer_.number == number;
  };
  if (!AwaitHost(box, answered)) answer_ = {.number = number};
  for (int i = 0; i < answer_.placements; ++i) {
    const auto& [fetch, expert] = box.placements[i];
    if (i < answer_.fetches) FetchExperts({&fetch, 1}, experts, hidden);
    const_cast<const std::byte*&>(experts.slots[expert]) = fetch.to;
  }
  if (mail.is_staggered) std::atomic_ref(box.fetched).store(number);
}

void CpuOps::AddHostExperts(int rows, const Mail& mail, float scale, Rows sum) {
  const auto computed = [&] {
    return std::atomic_ref(mail.box->computed).load() == answer_.number;
  };
  if (answer_.host_computes == 0 || !AwaitHost(*mail.box, computed)) return;
  for (int i = 0; i < rows * sum.width; ++i) sum.data[i] += scale * mail.outputs.data[i];
}

}  // namespace yoke::cpu
