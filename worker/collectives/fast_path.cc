#include "worker/collectives/fast_path.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/program/exchange_limits.h"
#include "worker/collectives/stopwatch.h"

namespace yoke {
namespace {

constexpr int64_t kFloatBytes = sizeof(float);

// Of an all-reduce of kRowBytes, and of kMostDirectBytes.
struct Times {
  double row_seconds = 0;
  double most_seconds = 0;
};

// The size up to which `direct` is the faster, given that it is for a row.
int64_t CrossoverBytes(const Times& direct, const Times& usual) {
  const double lead = usual.row_seconds - direct.row_seconds;
  const double lag = std::max(direct.most_seconds - usual.most_seconds, 0.0);
  return kRowBytes + static_cast<int64_t>(lead / (lead + lag) * (kMostDirectBytes - kRowBytes));
}

// Chooses by kind and size alone, so all ranks choose alike.
class TwoPaths final : public Collectives {
 public:
  explicit TwoPaths(std::unique_ptr<Collectives> usual) : usual_(std::move(usual)) {}

  Collectives& usual() { return *usual_; }

  // A link that is not used is kept too, since a peer may still have its memory open.
  Collectives& Keep(std::unique_ptr<Collectives> link) {
    return *links_.emplace_back(std::move(link));
  }

  void Use(Collectives& direct, int64_t most_bytes) {
    direct_ = &direct;
    most_bytes_ = most_bytes;
  }

  // A send must not make the ranks meet.
  void Run(const Exchange& exchange, void* data, int64_t bytes) override {
    (exchange.kind == Exchange::Kind::kSend ? *usual_ : For(bytes)).Run(exchange, data, bytes);
  }

  bool FusedAllReduce(const Exchange& exchange, float* terms, float* residual, int count) override {
    return For(count * kFloatBytes).FusedAllReduce(exchange, terms, residual, count);
  }

  void GatherColumns(int to, int rows, Rows matrix, std::span<const Interval> columns) override {
    const int widest = std::ranges::max(columns, {}, &Interval::size).size();
    For(kFloatBytes * rows * widest).GatherColumns(to, rows, matrix, columns);
  }

  bool joins_unlike_devices() const override { return usual_->joins_unlike_devices(); }

  absl::Status status() override {
    RETURN_IF_ERROR(usual_->status());
    return direct_->status();
  }

  void Abort() override {
    direct_->Abort();
    usual_->Abort();
  }

 private:
  Collectives& For(int64_t bytes) { return bytes <= most_bytes_ ? *direct_ : *usual_; }

  std::vector<std::unique_ptr<Collectives>> links_;
  const std::unique_ptr<Collectives> usual_;
  Collectives* direct_ = usual_.get();
  int64_t most_bytes_ = 0;
};

// Whatever a candidate does, the ranks make the same calls of the usual collectives.
class Judge {
 public:
  Judge(Collectives& usual, const FastPathTrial& trial, Buffer word, Buffer zeros)
      : trial_(trial),
        stopwatch_(trial.backend, &usual, trial.ranks, std::move(word)),
        zeros_(std::move(zeros)) {}

  // Turns `verdict` into a failure on all ranks if it is one on any.
  absl::Status Share(absl::Status& verdict) {
    ASSIGN_OR_RETURN(const double failures, stopwatch_.MeanOverRanks(verdict.ok() ? 0 : 1));
    if (failures > 0) verdict.Update(absl::UnavailableError("another rank could not use it"));
    return absl::OkStatus();
  }

  absl::StatusOr<Times> Time(Collectives& link) {
    ASSIGN_OR_RETURN(const double row_seconds, Time(link, kRowBytes));
    ASSIGN_OR_RETURN(const double most_seconds, Time(link, kMostDirectBytes));
    return Times{row_seconds, most_seconds};
  }

  // The times count only if `verdict` is left OK.
  absl::StatusOr<Times> Try(Collectives& link, absl::Status& verdict) {
    std::promise<void> ended;
    std::future<bool> is_late = std::async(std::launch::async, [&, end = ended.get_future()] {
      if (end.wait_for(trial_.deadline) == std::future_status::ready) return false;
      link.Abort();
      return true;
    });
    absl::StatusOr<Times> times = CheckAndTime(link, verdict);
    ended.set_value();
    RETURN_IF_ERROR(times.status());
    // The first abort frees every rank, so the others' deadlines may not have passed yet.
    ASSIGN_OR_RETURN(const double late_ranks, stopwatch_.MeanOverRanks(is_late.get() ? 1 : 0));
    if (late_ranks > 0) {
      verdict = absl::DeadlineExceededError(
          absl::StrFormat("its test did not end within %g s",
                          std::chrono::duration<double>(trial_.deadline).count()));
    }
    verdict.Update(link.status());
    RETURN_IF_ERROR(Share(verdict));
    return times;
  }

 private:
  absl::StatusOr<Times> CheckAndTime(Collectives& link, absl::Status& verdict) {
    verdict = CheckDirectLink(link, trial_.backend, trial_.rank, trial_.ranks);
    RETURN_IF_ERROR(Share(verdict));
    return verdict.ok() ? Time(link) : Times();
  }

  absl::StatusOr<double> Time(Collectives& link, int64_t bytes) {
    ASSIGN_OR_RETURN(const double seconds, stopwatch_.Time([&] {
      link.Run({Exchange::Kind::kAllReduce}, zeros_.get(), bytes);
    }));
    return stopwatch_.MeanOverRanks(seconds);
  }

  const FastPathTrial& trial_;
  Stopwatch stopwatch_;
  const Buffer zeros_;
};

}  // namespace

absl::StatusOr<FastPathReport> AddFastPath(std::unique_ptr<Collectives>& collectives,
                                           std::vector<LinkCandidate> candidates,
                                           const FastPathTrial& trial) {
  auto* paths = new TwoPaths(std::move(collectives));
  collectives.reset(paths);
  ASSIGN_OR_RETURN(Buffer word, trial.backend.Allocate(sizeof(float)));
  ASSIGN_OR_RETURN(Buffer zeros, trial.backend.Allocate(kMostDirectBytes));
  Judge judge(paths->usual(), trial, std::move(word), std::move(zeros));
  ASSIGN_OR_RETURN(const Times usual, judge.Time(paths->usual()));

  FastPathReport report = {.usual_seconds = usual.row_seconds};
  std::string reasons;
  for (auto& [name, opened] : candidates) {
    absl::Status verdict = opened.status();
    Collectives* link = opened.ok() ? &paths->Keep(*std::move(opened)) : nullptr;
    if (trial.shares_device && report.direct_seconds > 0) continue;
    RETURN_IF_ERROR(judge.Share(verdict));
    if (!verdict.ok()) {  // As is usual for peer memory on GeForce cards.
      absl::StrAppend(&reasons, "; ", name, " it cannot be opened: ", verdict.message());
      continue;
    }
    ASSIGN_OR_RETURN(const Times times, judge.Try(*link, verdict));
    if (!verdict.ok()) {
      report.warnings.push_back(
          absl::StrCat("the direct all-reduce ", name, " is not used: ", verdict.message()));
    } else if (trial.shares_device) {
      report.direct_seconds = times.row_seconds;
      paths->Use(*link, kMostDirectBytes);
    } else if (times.row_seconds >= usual.row_seconds) {
      absl::StrAppendFormat(&reasons, "; %s it takes %.0f us, and NCCL %.0f us", name,
                            1e6 * times.row_seconds, 1e6 * usual.row_seconds);
    } else if (report.direct_seconds == 0 || times.row_seconds < report.direct_seconds) {
      report.direct_seconds = times.row_seconds;
      paths->Use(*link, CrossoverBytes(times, usual));
    }
  }
  if (report.direct_seconds == 0) {
    report.warnings.push_back(absl::StrCat("decoding uses NCCL and not the direct all-reduce",
                                           reasons, ". --exchange nccl skips this test"));
  }
  return report;
}

}  // namespace yoke
