#include "coordinator/scheduler/request_queue.h"

#include <algorithm>
#include <ranges>
#include <utility>

namespace yoke {
namespace {

using GroupKey = std::pair<uint64_t, RequestId>;

GroupKey GroupOf(const OpenRequest& request) {
  const uint64_t group = request.sequence.request().group;
  return {group, group == 0 ? request.id : 0};
}

}  // namespace

OpenRequest& RequestQueue::Add(RequestId id, Sequence sequence) {
  OpenRequest request = {
      .id = id, .sequence = std::move(sequence), .queued_at = ++clock_, .summary = {.id = id}};
  return requests_.emplace(id, std::move(request)).first->second;
}

OpenRequest* RequestQueue::Find(RequestId id) {
  const auto found = requests_.find(id);
  return found == requests_.end() ? nullptr : &found->second;
}

const OpenRequest* RequestQueue::Suspect() const {
  for (const auto& [id, request] : requests_) {
    if (request.suspicion.must_run_alone() && !request.is_paused) return &request;
  }
  return nullptr;
}

std::vector<OpenRequest*> RequestQueue::Candidates(const RequestList& running) {
  const OpenRequest* suspect = Suspect();
  std::map<GroupKey, OpenRequest*> heads;
  for (auto& [id, request] : requests_) {
    if (request.phase() != Phase::kWaiting || !MayRun(request, suspect)) continue;
    heads.try_emplace(GroupOf(request), &request);
  }
  std::map<std::pair<int, int64_t>, OpenRequest*> line;
  for (const auto& [group, head] : heads)
    line[{SlotsOfGroup(*head, running), head->queued_at}] = head;
  const auto in_order = std::views::values(line);
  return {in_order.begin(), in_order.end()};
}

void RequestQueue::NoteAdmission(const OpenRequest& request) {
  for (auto& [id, other] : requests_) {
    if (&other != &request && GroupOf(other) == GroupOf(request)) other.queued_at = ++clock_;
  }
}

OpenRequest& RequestQueue::Victim(const RequestList& running) {
  return *std::ranges::max(running, {}, [&](const OpenRequest* request) {
    return std::pair(SlotsOfGroup(*request, running), request->id);
  });
}

int RequestQueue::SlotsOfGroup(const OpenRequest& request, const RequestList& running) {
  return static_cast<int>(std::ranges::count(
      running, GroupOf(request), [](const OpenRequest* other) { return GroupOf(*other); }));
}

bool RequestQueue::IsLastSample(const OpenRequest& request) const {
  return std::ranges::none_of(std::views::values(requests_), [&](const OpenRequest& other) {
    return &other != &request && GroupOf(other) == GroupOf(request) &&
           other.sequence.has_rows_left() &&
           other.sequence.request().prompt == request.sequence.request().prompt;
  });
}

}  // namespace yoke
