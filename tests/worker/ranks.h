// Runs steps on all ranks of a plan, as threads of the test.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "worker/step_runner.h"

namespace yoke::testing {

using Outputs = std::vector<internal::OutputToken>;

// Steps written down ahead of time, which is possible because the ranks keep the tokens.
class Script {
 public:
  explicit Script(const v1::Plan& plan) : plan_(plan) {}

  // Begins a step on the plan's first prompt path, which the calls below add to.
  Script& Step();

  // Admits a prompt for greedy sampling, and grants pages that are neither adjacent nor in order.
  Script& Admit(int slot, const std::vector<int>& prompt);
  internal::SamplingParams& last_sampling();

  // Runs the slot's next `rows` positions.
  Script& Chunk(int slot, int rows, int outputs);

  // Saves a checkpoint after `rows` of the last chunk's rows, and keeps it from the next step on.
  Script& CheckpointAfter(int rows, int checkpoint);
  // Has the slot that was last admitted go on from a checkpoint, and from another slot's pages.
  Script& Resume(int checkpoint, int position, int from_slot);
  // Likewise from the pages alone, for a model without recurrent state.
  Script& Resume(int position, int from_slot);
  // Keeps the state that the slot has before this step.
  Script& Save(int slot, int checkpoint);
  Script& HaltAt(int token);  // For the last admission.

  // Has the head draft after `token`, the slot's next.
  Script& Draft(int slot, int token, int depth);

  // Has the slot's next chunk or draft start at an earlier position.
  Script& Rewind(int slot, int position);

  Script& WithholdTokens();
  // Runs the slot's next position, whose token was withheld.
  Script& Feed(int slot, int token);

  const std::vector<internal::Step>& steps() const { return steps_; }

 private:
  int PageOf(int slot, int index) const;

  const v1::Plan& plan_;
  std::vector<std::pair<int, int>>
      checkpoints_;  // Of the last step: a spare slot and a checkpoint.
  std::vector<internal::Step> steps_;
  std::vector<int> positions_ = std::vector<int>(plan_.parallel());
};

using MakeBackend = std::function<absl::StatusOr<std::unique_ptr<Backend>>()>;
absl::StatusOr<std::unique_ptr<Backend>> OneCpuThread();

// Calls `body` for each rank on a thread of its own, with shared-memory collectives, or null for
// one rank.
void OnEachRank(int ranks, const std::function<void(int, std::unique_ptr<Collectives>)>& body);

// Submits the steps as fast as the ranks take them, and returns each slot's outputs.
absl::StatusOr<std::vector<Outputs>> RunScript(const ModelSpec& model, const v1::Plan& plan,
                                               const Script& script,
                                               const MakeBackend& make_backend = OneCpuThread);

// Likewise, where start(rank, collectives) calls StartRank.
using RankStarter =
    std::function<absl::StatusOr<std::unique_ptr<StepRunner>>(int, std::unique_ptr<Collectives>)>;
absl::StatusOr<std::vector<Outputs>> RunScript(const v1::Plan& plan, const Script& script,
                                               const RankStarter& start);

}  // namespace yoke::testing
