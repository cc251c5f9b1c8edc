#include "tests/worker/ranks.h"

#include <sys/mman.h>
#include <unistd.h>

#include <future>
#include <thread>
#include <utility>

#include "common/base/arithmetic.h"
#include "kernels/cpu/cpu_backend.h"
#include "worker/collectives/shared_memory.h"

namespace yoke::testing {
namespace {

internal::PageCopy CopyOf(internal::PageCopy::Kind kind, int from, int to) {
  internal::PageCopy copy;
  copy.set_kind(kind);
  copy.set_from(from);
  copy.set_to(to);
  return copy;
}

absl::Status Collect(StepRunner& runner, const Script& script, bool has_outputs,
                     std::vector<Outputs>& slots) {
  for (const internal::Step& step : script.steps()) {
    ASSIGN_OR_RETURN(const internal::StepReport report, runner.NextReport());
    YOKE_CHECK(report.number() == step.number());
    int next = 0;
    const auto take = [&](int slot, int count) {
      for (int i = 0; has_outputs && i < count; ++i) {
        YOKE_CHECK(next < report.outputs_size());
        slots[slot].push_back(report.outputs(next++));
      }
    };
    for (const internal::Chunk& chunk : step.chunks()) take(chunk.slot(), chunk.outputs());
    for (int depth = 0; depth < step.draft().depth(); ++depth) {
      for (const auto& sequence : step.draft().sequences()) take(sequence.slot(), 1);
    }
    YOKE_CHECK(next == report.outputs_size());
  }
  return absl::OkStatus();
}

absl::Status Drive(StepRunner& runner, const Script& script, bool has_outputs,
                   std::vector<Outputs>& slots) {
  std::future<absl::Status> collected = std::async(std::launch::async, [&] {
    absl::Status status = Collect(runner, script, has_outputs, slots);
    if (!status.ok()) runner.Abort();
    return status;
  });
  for (const internal::Step& step : script.steps()) {
    absl::Status status = runner.Submit(step);
    if (absl::IsAborted(status)) break;
    if (status.ok()) continue;
    runner.Abort();
    return status;
  }
  return collected.get();
}

}  // namespace

Script& Script::Step() {
  steps_.emplace_back();
  steps_.back().set_number(std::ssize(steps_));
  if (!plan_.prompt_options().empty()) steps_.back().set_path(plan_.prompt_options(0).path());
  for (const auto& [slot, checkpoint] : std::exchange(checkpoints_, {})) Save(slot, checkpoint);
  return *this;
}

Script& Script::Admit(int slot, const std::vector<int>& prompt) {
  internal::Admission& admission = *steps_.back().add_admissions();
  admission.set_slot(slot);
  admission.mutable_tokens()->Add(prompt.begin(), prompt.end());
  admission.set_prompt_length(admission.tokens_size());
  last_sampling().set_repetition_penalty(1);
  last_sampling().set_top_p(1);
  last_sampling().set_top_logprobs(kMaxTopLogprobs);
  internal::PageGrant& grant = *steps_.back().add_grants();
  grant.set_slot(slot);
  for (int i = 0; i < DivideUp(plan_.context(), kPageTokens); ++i) grant.add_pages(PageOf(slot, i));
  positions_[slot] = 0;
  return *this;
}

internal::SamplingParams& Script::last_sampling() {
  return *steps_.back().mutable_admissions()->rbegin()->mutable_sampling();
}

int Script::PageOf(int slot, int index) const {
  return (DivideUp(plan_.context(), kPageTokens) - 1 - index) * plan_.parallel() + slot;
}

Script& Script::CheckpointAfter(int rows, int checkpoint) {
  internal::Checkpoint& saved = *steps_.back().mutable_chunks()->rbegin()->add_checkpoints();
  saved.set_rows(rows);
  saved.set_slot(plan_.parallel() + static_cast<int>(checkpoints_.size()));
  checkpoints_.emplace_back(saved.slot(), checkpoint);
  return *this;
}

Script& Script::Save(int slot, int checkpoint) {
  *steps_.back().add_state_copies() = CopyOf(internal::PageCopy::SWAP_OUT, slot, checkpoint);
  return *this;
}

Script& Script::Resume(int checkpoint, int position, int from_slot) {
  internal::Step& step = steps_.back();
  const int slot = step.admissions().rbegin()->slot();
  *step.add_state_copies() = CopyOf(internal::PageCopy::SWAP_IN, checkpoint, slot);
  return Resume(position, from_slot);
}

Script& Script::Resume(int position, int from_slot) {
  internal::Step& step = steps_.back();
  const int slot = step.admissions().rbegin()->slot();
  for (int i = 0; i < DivideUp(position, kPageTokens); ++i) {
    *step.add_page_copies() =
        CopyOf(internal::PageCopy::ON_DEVICE, PageOf(from_slot, i), PageOf(slot, i));
  }
  positions_[slot] = position;
  return *this;
}

Script& Script::HaltAt(int token) {
  steps_.back().mutable_admissions()->rbegin()->add_halting_tokens(token);
  return *this;
}

Script& Script::Draft(int slot, int token, int depth) {
  internal::DraftRequest& drafting = *steps_.back().mutable_draft();
  drafting.set_depth(depth);
  internal::DraftRequest::Sequence& start = *drafting.add_sequences();
  start.set_slot(slot);
  start.set_position(positions_[slot]);
  start.set_token(token);
  return *this;
}

Script& Script::Rewind(int slot, int position) {
  positions_[slot] = position;
  return *this;
}

Script& Script::WithholdTokens() {
  steps_.back().set_withholds_tokens(true);
  return *this;
}

Script& Script::Feed(int slot, int token) {
  Chunk(slot, 1, 1);
  steps_.back().mutable_chunks()->rbegin()->add_tokens(token);
  return *this;
}

Script& Script::Chunk(int slot, int rows, int outputs) {
  internal::Chunk& chunk = *steps_.back().add_chunks();
  chunk.set_slot(slot);
  chunk.set_position(positions_[slot]);
  chunk.set_rows(rows);
  chunk.set_outputs(outputs);
  positions_[slot] += rows;
  return *this;
}

absl::StatusOr<std::unique_ptr<Backend>> OneCpuThread() { return MakeCpuBackend({-1}); }

void OnEachRank(int ranks, const std::function<void(int, std::unique_ptr<Collectives>)>& body) {
  const int fd = memfd_create("ranks", MFD_CLOEXEC);
  std::vector<std::jthread> threads(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    threads[rank] = std::jthread(
        body, rank, ranks == 1 ? nullptr : MakeSharedMemoryCollectives(fd, rank, ranks).value());
  }
  close(fd);
}

absl::StatusOr<std::vector<Outputs>> RunScript(const ModelSpec& model, const v1::Plan& plan,
                                               const Script& script,
                                               const MakeBackend& make_backend) {
  return RunScript(
      plan, script,
      [&](int rank,
          std::unique_ptr<Collectives> collectives) -> absl::StatusOr<std::unique_ptr<StepRunner>> {
        ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend, make_backend());
        return StartRank(model, plan, rank, std::move(backend), std::move(collectives), nullptr);
      });
}

absl::StatusOr<std::vector<Outputs>> RunScript(const v1::Plan& plan, const Script& script,
                                               const RankStarter& start) {
  std::vector<Outputs> slots(plan.parallel());
  // A rank that is destroyed aborts the others, and the first stage ends before the last.
  std::vector<std::unique_ptr<StepRunner>> runners(plan.ranks_size());
  const auto run = [&](int rank, std::unique_ptr<Collectives> collectives) -> absl::Status {
    ASSIGN_OR_RETURN(runners[rank], start(rank, std::move(collectives)));
    return Drive(*runners[rank], script, rank == FlowOf(plan).sampler(), slots);
  };
  std::vector<absl::Status> results(plan.ranks_size());
  OnEachRank(plan.ranks_size(), [&](int rank, std::unique_ptr<Collectives> collectives) {
    results[rank] = run(rank, std::move(collectives));
  });
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return slots;
}

}  // namespace yoke::testing
