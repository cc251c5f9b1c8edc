// The open requests, and the order in which they get slots and lose them.
#pragma once

#include <map>

#include "coordinator/scheduler/open_request.h"

namespace yoke {

// Slots are shared fairly between groups: the group with the fewest is admitted next, and the one
// with the most is preempted first. Groups with equally many take turns, in the order of arrival.
// A paused request does not run, and nor does any other while a suspect must run alone.
class RequestQueue {
 public:
  using Requests = std::map<RequestId, OpenRequest>;

  // A lower id must mean an older request.
  OpenRequest& Add(RequestId id, Sequence sequence);
  void Remove(RequestId id) { requests_.erase(id); }
  OpenRequest* Find(RequestId id);  // Null if it has ended.
  Requests& all() { return requests_; }
  const Requests& all() const { return requests_; }

  // The request that must run alone, or null.
  const OpenRequest* Suspect() const;
  static bool MayRun(const OpenRequest& request, const OpenRequest* suspect) {
    return !request.is_paused && (suspect == nullptr || suspect == &request);
  }

  // Each group's oldest waiting request that may run, in the order of admission.
  std::vector<OpenRequest*> Candidates(const RequestList& running);
  // Sends the rest of the request's group to the back of the line.
  void NoteAdmission(const OpenRequest& request);

  // The youngest request of the largest group, and so never the oldest of several.
  static OpenRequest& Victim(const RequestList& running);
  static int SlotsOfGroup(const OpenRequest& request, const RequestList& running);
  // Whether no other request of its group with the same prompt has rows left to run.
  bool IsLastSample(const OpenRequest& request) const;

 private:
  Requests requests_;
  int64_t clock_ = 0;
};

}  // namespace yoke
