#include "worker/collectives/host_collectives.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

using Kind = Exchange::Kind;

class HostCollectives final : public Collectives {
 public:
  HostCollectives(std::vector<Interval> hosts, int rank, std::unique_ptr<Collectives> all,
                  std::unique_ptr<Collectives> local)
      : hosts_(std::move(hosts)),
        rank_(rank),
        own_(HostOf(rank)),
        all_(std::move(all)),
        local_(std::move(local)) {}

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    const bool is_send = exchange.kind == Kind::kSend;
    if (is_send ? HostOf(exchange.from) == HostOf(exchange.to)
                : exchange.has_groups() && exchange.sources == exchange.targets) {
      return RunLocally(exchange, data, bytes);
    }
    if (!exchange.has_groups()) return all_->Run(exchange, data, bytes);
    // From one host to another, the data crosses the network only once.
    const Exchange send = {Kind::kSend, exchange.sums() ? exchange.sources.begin : exchange.from,
                           exchange.spreads() ? exchange.targets.begin : exchange.to};
    if (exchange.sums() && own_ == exchange.sources) {
      RunLocally({.kind = Kind::kReduce, .to = send.from}, data, bytes);
    }
    if (send.involves(rank_)) all_->Run(send, data, bytes);
    if (exchange.spreads() && own_ == exchange.targets) {
      RunLocally({.kind = Kind::kBroadcast, .from = send.to}, data, bytes);
    }
  }

  bool FusedAllReduce(const Exchange& exchange, float* terms, float* residual, int count) override {
    if (exchange.sources != exchange.targets) return false;
    Collectives* group = exchange.has_groups() ? local_.get() : all_.get();
    return group != nullptr && group->FusedAllReduce({exchange.kind}, terms, residual, count);
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    const Interval host = HostOf(to);
    if (!std::ranges::all_of(columns.first(host.begin), &Interval::empty) ||
        !std::ranges::all_of(columns.subspan(host.end), &Interval::empty)) {
      all_->GatherColumns(to, rows, matrix, columns);
    } else if (host == own_ && local_ != nullptr) {
      local_->GatherColumns(to - host.begin, rows, matrix,
                            columns.subspan(host.begin, host.size()));
    }
  }

  bool joins_unlike_devices() const override { return all_->joins_unlike_devices(); }

  absl::Status status() override {
    RETURN_IF_ERROR(all_->status());
    return local_ != nullptr ? local_->status() : absl::OkStatus();
  }

  void Abort() override {
    all_->Abort();
    if (local_ != nullptr) local_->Abort();
  }

 private:
  void RunLocally(const Exchange& exchange, void* data, int64_t bytes) {
    if (local_ == nullptr) return;
    const auto renumber = [&](int rank) { return std::max(rank - own_.begin, 0); };
    local_->Run({exchange.kind, renumber(exchange.from), renumber(exchange.to)}, data, bytes);
  }

  Interval HostOf(int rank) const {
    return *std::ranges::upper_bound(hosts_, rank, {}, &Interval::end);
  }

  const std::vector<Interval> hosts_;
  const int rank_;
  const Interval own_;
  const std::unique_ptr<Collectives> all_;
  const std::unique_ptr<Collectives> local_;
};

}  // namespace

std::unique_ptr<Collectives> MakeHostCollectives(std::vector<Interval> hosts, int rank,
                                                 std::unique_ptr<Collectives> all,
                                                 std::unique_ptr<Collectives> local) {
  return std::make_unique<HostCollectives>(std::move(hosts), rank, std::move(all),
                                           std::move(local));
}

}  // namespace yoke
