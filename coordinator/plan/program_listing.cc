#include "coordinator/plan/program_listing.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/op_times.h"

namespace yoke {
namespace {

std::string ShapesOf(std::span<const op::Matrix> matrices) {
  return absl::StrJoin(matrices, ", ", [](std::string* out, const op::Matrix& matrix) {
    absl::StrAppendFormat(out, "%s %dx%d", FormatOf(matrix.type).name, matrix.rows, matrix.columns);
  });
}

std::string NameOf(const Exchange& exchange) {
  switch (exchange.kind) {
    case Exchange::Kind::kSend:
      return absl::StrCat("send from rank ", exchange.from, " to ", exchange.to);
    case Exchange::Kind::kBroadcast:
      return absl::StrCat("broadcast from rank ", exchange.from);
    case Exchange::Kind::kReduce:
      return absl::StrCat("reduce to rank ", exchange.to);
    default:
      return "all-reduce";
  }
}

// What tells ops of one kind apart.
struct Detail {
  std::string operator()(const op::Embed& op) const { return ShapesOf({&op.table, 1}); }
  std::string operator()(const op::Collective& op) const {
    return NameOf(op.exchange) + (op.is_for_unlike_devices ? ", only among unlike cards" : "");
  }
  std::string operator()(const op::NormGemm& op) const { return ShapesOf(op.matrices); }
  std::string operator()(const op::Gemm& op) const { return ShapesOf({&op.matrix, 1}); }
  std::string operator()(const op::SwiGlu& op) const {
    return ShapesOf(std::array{op.gate, op.up});
  }

  std::string operator()(const op::BatchedGemm& op) const {
    return absl::StrCat(op.matrices.size(), " of ", ShapesOf({op.matrices.data(), 1}));
  }
  std::string operator()(const op::Attention& op) const {
    return absl::StrCat(op.queries.count, " heads of ", op.head_dim, op.IsFused() ? ", fused" : "",
                        op.indexer.top_k > 0 ? ", sparse" : "");
  }
  std::string operator()(const op::GatedDeltaRule& op) const {
    return absl::StrCat(op.value_heads, " heads of ", op.head_dim);
  }
  std::string operator()(const op::Route& op) const {
    return absl::StrCat("top ", op.rule.top_k, " of ", op.logits.rows);
  }
  std::string operator()(const op::Experts& op) const {
    return absl::StrCat(op.count, op.table.empty() ? " offloaded" : "", ", each ",
                        ShapesOf(std::array{op.slot.gate, op.slot.up, op.slot.down}));
  }
  template <typename Other>
  std::string operator()(const Other& /*op*/) const {
    return "";
  }
};

void AppendLine(std::string& text, const char* name, double bytes, double seconds,
                const std::string& detail) {
  // The columns count characters, and the micro sign has two bytes.
  const std::string time = FormatSeconds(seconds);
  absl::StrAppendFormat(&text, "    %-18s %12.0f B %*s%s%s\n", name, bytes, seconds < 1e-3 ? 10 : 9,
                        time, detail.empty() ? "" : "  ", detail);
}

void AppendProgram(std::string& text, const OpTimes& times, const Program& program, Chunk chunk) {
  for (size_t index = 0; const Program::Segment& segment : program.segments) {
    std::vector<OpTimes::Cost> costs;
    times.Segment(program, index, chunk, 0, &costs);
    const std::span<const Op> ops = program.OpsOf(index++);
    if (ops.empty()) continue;
    absl::StrAppend(&text, "  ",
                    segment.layer < 0 ? "" : absl::StrCat("layer ", segment.layer, " "),
                    segment.name, "\n");
    for (size_t i = 0; i < ops.size(); ++i) {
      AppendLine(text, std::visit([](const auto& op) { return op.kName; }, ops[i]), costs[i].bytes,
                 costs[i].seconds + costs[i].exchange_seconds, std::visit(Detail(), ops[i]));
    }
  }
}

}  // namespace

std::string ListPrograms(const PlanInputs& inputs, const v1::Plan& plan) {
  const std::vector<RankSpeed> speeds = RankSpeeds(inputs.topology, inputs.rates, plan);
  const ExchangeTimes exchanges(inputs, plan);
  const int context = plan.prediction().decode_steps(0).context();
  const Chunk chunk = {1, static_cast<double>(context)};
  std::string text;
  for (int rank = 0; rank < plan.ranks_size(); ++rank) {
    const OpTimes times(inputs.model, plan, rank, speeds[rank], exchanges);
    absl::StrAppendFormat(&text, "\nProgram of rank %d, decoding after %d tokens\n", rank, context);
    AppendProgram(text, times, times.layout().forward, chunk);
    AppendProgram(text, times, times.layout().head, chunk);
  }
  return text;
}

}  // namespace yoke
