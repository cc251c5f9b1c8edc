// One rank: its shard of a model, and the steps that run on it.
#pragma once

#include <memory>

#include "common/base/status.h"
#include "common/model/model_spec.h"
#include "kernels/backend.h"
#include "proto/plan.pb.h"
#include "proto/step.pb.h"
#include "worker/collectives/collectives.h"
#include "worker/executor.h"

namespace yoke {

// The thread that made the back end calls StartRank and Submit. A second one may call NextReport.
class StepRunner {
 public:
  virtual ~StepRunner() = default;

  // Queues `step`; on a CPU rank that also runs it. Blocks while kStepsInFlight steps have not been
  // taken by NextReport. An invalid step fails with InvalidArgument, on every rank alike, and
  // changes nothing. An admission takes away the slot's pages. A chunk's positions must lie below
  // the plan's context, and have their tokens and pages.
  virtual absl::Status Submit(const internal::Step& step) = 0;

  // Blocks until the oldest unreported step has been submitted and is done. After a failure of the
  // device or of an exchange, the rank is of no more use.
  virtual absl::StatusOr<internal::StepReport> NextReport() = 0;

  // Makes Submit and NextReport fail with Aborted, now and later, and aborts the collectives. Any
  // thread may call it. A broken GPU may never let go, so exit at a deadline.
  virtual void Abort() = 0;

  // Any thread may call these two. The second is ExpertUses::Totals, or empty without offloading.
  virtual const HostPools& pools() const = 0;
  virtual std::vector<int64_t> TakeExpertUses() = 0;
};

// Checks the plan, allocates what LayOutRank says, loads the shard of
// plan.ranks(rank), and warms up. All ranks must call it at the same time. `backend` is new, and
// `collectives` is null if the plan has one rank. `model` is not needed afterwards.
absl::StatusOr<std::unique_ptr<StepRunner>> StartRank(const ModelSpec& model, const v1::Plan& plan,
                                                      int rank, std::unique_ptr<Backend> backend,
                                                      std::unique_ptr<Collectives> collectives,
                                                      const LoadProgress& progress,
                                                      const RankSetting& setting = {});

}  // namespace yoke
