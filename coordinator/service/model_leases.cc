#include "coordinator/service/model_leases.h"

#include <algorithm>

#include "absl/strings/str_format.h"

namespace yoke {

ModelLeases::Lease::~Lease() {
  const std::lock_guard lock(issuer_.mutex_);
  if (granted_ != nullptr) {
    granted_.reset();
    --issuer_.holders_;
    issuer_.idle_since_ = issuer_.now_();
  }
  std::erase(issuer_.waiting_, this);
  // This may have been the last request for another model, behind which the others had queued.
  const auto is_for_resident = [&](const Lease* lease) {
    return issuer_.resident_ != nullptr && lease->model_ == issuer_.resident_->index;
  };
  if (std::ranges::all_of(issuer_.waiting_, is_for_resident)) issuer_.GrantWaiting();
}

absl::StatusOr<const ResidentModel*> ModelLeases::Lease::Await(
    std::chrono::milliseconds patience) const {
  std::unique_lock lock(issuer_.mutex_);
  issuer_.answered_.wait_for(lock, patience,
                             [this] { return granted_ != nullptr || !refusal_.ok(); });
  RETURN_IF_ERROR(refusal_);
  return granted_.get();
}

absl::StatusOr<std::shared_ptr<ModelLeases::Lease>> ModelLeases::Request(
    int model, std::optional<int> most_waiting) {
  auto lease = std::make_shared<Lease>(*this, model);  // Its destructor takes the lock.
  const std::lock_guard lock(mutex_);
  const bool is_resident = resident_ != nullptr && resident_->index == model;
  if (is_resident && (waiting_.empty() || now_() < turn_end_)) {
    lease->granted_ = resident_;
    ++holders_;
    return lease;
  }
  RETURN_IF_ERROR(closure_);
  if (most_waiting && std::ranges::count(waiting_, model, &Lease::model_) >= *most_waiting) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the queue is full, with %d requests waiting for the model to load (--max-queue); try "
        "again shortly",
        *most_waiting));
  }
  waiting_.push_back(lease.get());
  return lease;
}

int ModelLeases::CountWaiting(int model) const {
  const std::lock_guard lock(mutex_);
  return static_cast<int>(std::ranges::count(waiting_, model, &Lease::model_));
}

std::optional<ModelLeases::Change> ModelLeases::TakeChange(
    std::optional<Clock::duration> idle_limit) {
  const std::lock_guard lock(mutex_);
  if (holders_ > 0 || !closure_.ok()) return std::nullopt;
  const Clock::time_point now = now_();
  const auto other = std::ranges::find_if(waiting_, [this](const Lease* lease) {
    return resident_ == nullptr || lease->model_ != resident_->index;
  });
  Change change;
  if (other != waiting_.end()) {
    const bool has_turn = resident_ != nullptr && now < turn_end_ && now < idle_since_ + kToolTime;
    if (has_turn) return std::nullopt;
    change.next = (*other)->model_;
  } else if (resident_ == nullptr || !idle_limit || now < idle_since_ + *idle_limit) {
    return std::nullopt;
  }
  resident_.reset();
  change_start_ = now;
  return change;
}

void ModelLeases::SetResident(std::shared_ptr<const ResidentModel> model) {
  const std::lock_guard lock(mutex_);
  resident_ = std::move(model);
  idle_since_ = now_();
  // The first load earns no turn, since it may have included a download.
  turn_end_ = idle_since_ + (idle_since_ - change_start_.value_or(idle_since_));
  GrantWaiting();
}

void ModelLeases::Refuse(int model, const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  RefuseWaiting(model, reason);
}

void ModelLeases::Close(const absl::Status& reason) {
  const std::lock_guard lock(mutex_);
  closure_.Update(reason);
  GrantWaiting();
  RefuseWaiting(std::nullopt, closure_);
}

void ModelLeases::GrantWaiting() {
  if (resident_ == nullptr) return;
  holders_ += static_cast<int>(std::erase_if(waiting_, [this](Lease* lease) {
    if (lease->model_ == resident_->index) lease->granted_ = resident_;
    return lease->granted_ != nullptr;
  }));
  answered_.notify_all();
}

void ModelLeases::RefuseWaiting(std::optional<int> model, const absl::Status& reason) {
  std::erase_if(waiting_, [&](Lease* lease) {
    if (!model || lease->model_ == *model) lease->refusal_ = reason;
    return !lease->refusal_.ok();
  });
  answered_.notify_all();
}

}  // namespace yoke
