#include "worker/collectives/gloo_collectives.h"

#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <exception>
#include <mutex>

#include "absl/strings/str_cat.h"
#include "common/base/arithmetic.h"

namespace yoke {
namespace {

using Kind = Exchange::Kind;
using Bytes = std::span<std::byte>;

constexpr size_t kPieceBytes = kMib;
constexpr uint64_t kTag = 0;  // Two ranks make their exchanges in one order, so one tag serves all.
// The coordinator decides when a peer is lost, and a rank may be idle for any time.
constexpr std::chrono::hours kNever{24 * 365};

absl::Status Failure(const char* doing, const std::exception& error) {
  return absl::UnavailableError(absl::StrCat("Gloo failed while ", doing, ": ", error.what()));
}

// Gloo sends only once the peer has announced its receive. So each rank always has a receive posted
// for each peer: a message then takes one trip and not three, and a pipeline stage can send a piece
// while the next stage is still busy. Gloo's own all-reduce would add in the order of a ring.
class GlooCollectives final : public Collectives {
 public:
  // Throws as Gloo does.
  GlooCollectives(const std::string& address, int rank, int ranks, const AddressExchange& exchange)
      : device_(gloo::transport::tcp::CreateDevice(address.c_str())),
        context_(device_->createContext(rank, ranks)),
        rank_(rank),
        peers_(ranks) {
    context_->setTimeout(kNever);
    std::vector<std::string> addresses(ranks);
    ForEachPeer([&](int peer) {
      const std::vector<char> bytes = context_->createPair(peer)->address().bytes();
      addresses[peer].assign(bytes.begin(), bytes.end());
    });
    addresses = exchange(addresses);
    ForEachPeer([&](int peer) {
      context_->getPair(peer)->connect({addresses[peer].begin(), addresses[peer].end()});
      Peer& link = peers_[peer];
      link.inbox.resize(kPieceBytes);
      link.sending = context_->createUnboundBuffer(outbox_.data(), kPieceBytes);
      link.receiving = context_->createUnboundBuffer(link.inbox.data(), kPieceBytes);
      link.receiving->recv(peer, kTag);
    });
  }

  // Gloo's thread must not write into an inbox that has been freed.
  ~GlooCollectives() override {
    ForEachPeer([&](int peer) { context_->getPair(peer)->close(); });
  }

  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    InPieces({static_cast<std::byte*>(data), static_cast<size_t>(bytes)}, [&](Bytes piece) {
      const auto receives = [&](int rank) { return exchange.spreads() || rank == exchange.to; };
      if (exchange.sums() || rank_ == exchange.from) Send(piece, receives);
      if (!receives(rank_)) return;
      if (exchange.sums()) {
        SumInRankOrder(piece);
      } else if (rank_ != exchange.from) {
        ReceiveInto(exchange.from, piece);
      }
    });
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    for (int64_t row = 0; row < rows; ++row) {
      for (int from = 0; from < std::ssize(columns); ++from) {
        const Exchange send{Kind::kSend, from, to};
        if (from == to || !send.involves(rank_)) continue;
        Run(send, matrix.data + row * matrix.width + columns[from].begin,
            columns[from].size() * int64_t{sizeof(float)});
      }
    }
  }

  absl::Status status() override {
    const std::lock_guard lock(mutex_);
    return failure_;
  }

  void Abort() override {
    Fail(absl::AbortedError("the exchanges between the ranks were aborted"));
    ForEachPeer([&](int peer) {
      peers_[peer].sending->abortWaitSend();
      peers_[peer].receiving->abortWaitRecv();
    });
  }

 private:
  struct Peer {
    std::vector<std::byte> inbox;
    std::unique_ptr<gloo::transport::UnboundBuffer> sending, receiving;
  };

  void ForEachPeer(const auto& visit) const {
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_) visit(peer);
    }
  }

  void InPieces(Bytes all, const auto& exchange) {
    try {
      for (size_t first = 0; first < all.size() && !failed_; first += kPieceBytes) {
        exchange(all.subspan(first, std::min(kPieceBytes, all.size() - first)));
      }
    } catch (const std::exception& error) {
      Fail(Failure("exchanging", error));
    }
  }

  // Leaves a copy in the outbox.
  void Send(Bytes piece, const auto& receives) {
    std::ranges::copy(piece, outbox_.begin());
    ForEachPeer([&](int peer) {
      if (receives(peer)) peers_[peer].sending->send(peer, kTag, 0, piece.size());
    });
    ForEachPeer([&](int peer) {
      if (receives(peer) && !failed_) peers_[peer].sending->waitSend();
    });
  }

  void Receive(int from, const auto& consume) {
    Peer& peer = peers_[from];
    if (failed_ || !peer.receiving->waitRecv()) return;
    consume(peer.inbox.data());
    peer.receiving->recv(from, kTag);
  }

  void ReceiveInto(int from, Bytes piece) {
    Receive(from, [&](const std::byte* data) { std::memcpy(piece.data(), data, piece.size()); });
  }

  void SumInRankOrder(Bytes piece) {
    const std::span sums(reinterpret_cast<float*>(piece.data()), piece.size() / sizeof(float));
    const auto add = [&](const std::byte* data) {
      const auto* terms = reinterpret_cast<const float*>(data);
      for (size_t i = 0; i < sums.size(); ++i) sums[i] += terms[i];
    };
    if (rank_ != 0) ReceiveInto(0, piece);
    for (int from = 1; from < std::ssize(peers_); ++from) {
      from == rank_ ? add(outbox_.data()) : Receive(from, add);
    }
  }

  void Fail(const absl::Status& failure) {
    const std::lock_guard lock(mutex_);
    failure_.Update(failure);
    failed_ = true;
  }

  const std::shared_ptr<gloo::transport::Device> device_;
  const std::shared_ptr<gloo::transport::Context> context_;
  const int rank_;
  std::vector<std::byte> outbox_ = std::vector<std::byte>(kPieceBytes);
  std::vector<Peer> peers_;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  absl::Status failure_;  // Guarded by `mutex_`.
};

}  // namespace

absl::StatusOr<std::unique_ptr<Collectives>> MakeGlooCollectives(const std::string& address,
                                                                 int rank, int ranks,
                                                                 const AddressExchange& exchange) {
  try {
    return std::make_unique<GlooCollectives>(address, rank, ranks, exchange);
  } catch (const std::exception& error) {
    return Failure("connecting the ranks", error);
  }
}

}  // namespace yoke
