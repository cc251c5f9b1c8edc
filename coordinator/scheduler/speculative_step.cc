#include "coordinator/scheduler/speculative_step.h"

#include <algorithm>

namespace yoke {
namespace {

Speculator::Target TargetOf(OpenRequest& request) {
  const Sequence& sequence = request.sequence;
  return {sequence.tokens(), sequence.unverified(), sequence.most_verify_rows(),
          sequence.awaits_outputs(), request.drafts};
}

// Without draft tokens, the request gets a decode token.
void AddToVerifyStep(OpenRequest& request, TokenSpan draft_tokens, NextStepParts step) {
  const internal::Chunk& chunk = draft_tokens.empty()
                                     ? step.builder.AddRows(request, 1)
                                     : step.builder.AddVerifyBatch(request, draft_tokens);
  step.sent.kind = StepKind::kVerify;
  step.sent.chunks.push_back({request.id, chunk.outputs(), static_cast<int>(draft_tokens.size())});
  step.sent.overlaps = step.pipeline.size() > 0;
}

void AddFollowUp(Speculator& speculator, OpenRequest& request, NextStepParts step) {
  if (request.sequence.is_constrained()) return;
  const std::vector<int32_t> draft_tokens = speculator.ProposeFollowUp(TargetOf(request));
  if (!draft_tokens.empty()) AddToVerifyStep(request, draft_tokens, step);
}

// Returns false if the constraints leave nothing of the drafts. Adds nothing until they have masks.
bool AddVerifyBatches(const RequestList& requests, std::span<const std::vector<int32_t>> drafts,
                      NextStepParts step) {
  std::vector<TokenSpan> allowed;
  for (size_t i = 0; i < requests.size(); ++i) {
    if (const auto tokens = requests[i]->sequence.Verifiable(drafts[i])) allowed.push_back(*tokens);
  }
  if (allowed.size() < requests.size()) return true;
  if (std::ranges::all_of(allowed, &TokenSpan::empty)) return false;
  for (size_t i = 0; i < requests.size(); ++i) AddToVerifyStep(*requests[i], allowed[i], step);
  return true;
}

}  // namespace

bool Speculate(Speculator& speculator, const RequestList& decoders, int stages,
               NextStepParts step) {
  const std::optional<StepKind> last = step.pipeline.last_kind();
  if (last == StepKind::kMtpDraft) return true;
  if (last == StepKind::kVerify) {
    if (!decoders.empty() && step.pipeline.size() < stages) {
      AddFollowUp(speculator, *decoders.front(), step);
    }
    return true;
  }
  // A draft may reach into one more page. A lone sequence has room for its whole context.
  const bool is_alone = decoders.size() == 1;
  if (!is_alone && step.builder.available_pages() < std::ssize(decoders)) return false;

  // Slow masks delay only their own reply: it misses steps, and beside others it gets no drafts.
  RequestList requests = decoders;
  std::erase_if(requests,
                [&](const OpenRequest* r) { return !is_alone && r->sequence.lacks_mask(); });
  if (requests.empty()) return false;
  std::vector<Speculator::Target> targets;
  for (OpenRequest* request : requests) {
    targets.push_back(TargetOf(*request));
    if (!is_alone && step.pipeline.HasSlowMasks(*request)) targets.back().most_rows = 1;
  }
  const Speculator::Proposal proposal = speculator.Propose(targets);
  // A draft must follow the last token, so the plain steps in flight are left to run out first.
  if (last || proposal.is_plain()) return !proposal.is_plain();
  if (proposal.mtp_depth == 0) return AddVerifyBatches(requests, proposal.drafts, step);
  step.sent.kind = StepKind::kMtpDraft;
  step.sent.speculating = static_cast<int>(requests.size());
  for (size_t i = 0; i < requests.size(); ++i) {
    if (targets[i].most_rows <= proposal.mtp_depth) continue;
    step.builder.AddMtpDraft(*requests[i], proposal.mtp_depth);
    step.sent.chunks.push_back({requests[i]->id, proposal.mtp_depth});
  }
  return true;
}

}  // namespace yoke
