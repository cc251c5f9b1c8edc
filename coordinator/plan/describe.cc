#include "coordinator/plan/describe.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/base/arithmetic.h"
#include "common/base/op_limits.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/hosts.h"
#include "coordinator/plan/placement.h"
#include "coordinator/topology/drawing.h"
#include "coordinator/topology/links.h"

namespace yoke {
namespace {

constexpr int kBarWidth = 48;
constexpr int kSubsetsDrawn = 10;

int64_t Mib(int64_t bytes) { return DivideUp(bytes, kMib); }

// Three digits, and never an exponent.
std::string Rounded(double value) {
  return absl::StrFormat("%.*f", value < 9.995 ? 2 : value < 99.95 ? 1 : 0, value);
}

std::string Lines(const char* prefix, const auto& sentences) {
  std::string text;
  for (const std::string& sentence : sentences) absl::StrAppend(&text, prefix, sentence, "\n");
  return text;
}

std::string DescribeSizes(const v1::Plan& plan) {
  const std::string images =
      plan.image_tokens() > 0 ? absl::StrCat(", images of up to ", plan.image_tokens(), " tokens")
                              : "";
  return absl::StrFormat(
      "%s split, context %d, parallel %d, %d tokens a step, KV for %d tokens and %d more in RAM%s",
      plan.split(), plan.context(), plan.parallel(), plan.step_rows(),
      int64_t{plan.kv_pages()} * kPageTokens, int64_t{plan.parked_pages()} * kPageTokens, images);
}

std::string DescribeDevice(const v1::RankPlan& rank, const v1::Topology& topology) {
  std::string device = "CPU";
  if (const v1::Gpu* gpu = FindGpu(OfHost(topology, rank.host()), rank.gpu())) {
    device = absl::StrCat("GPU ", gpu->index());
    if (!gpu->name().empty()) absl::StrAppend(&device, " (", gpu->name(), ")");
  }
  return absl::StrFormat(
      "%s, cores %s, %s%s", device, rank.cpus(),
      rank.numa_node() < 0 ? "memory not bound" : absl::StrCat("NUMA node ", rank.numa_node()),
      rank.has_cold_node() ? absl::StrCat(", cold node ", rank.cold_node()) : "");
}

std::string DescribeMemory(const v1::MemoryBudget& memory) {
  return absl::StrFormat("%d MiB: %d weights, %d KV, %d other", Mib(memory.total_bytes()),
                         Mib(memory.weight_bytes()), Mib(memory.kv_bytes()),
                         Mib(memory.working_bytes() + memory.runtime_bytes()));
}

std::string DescribeTiers(const v1::RankPlan& rank) {
  const v1::ExpertTiers& tiers = rank.tiers();
  std::vector<std::string> parts;
  const auto add = [&](int64_t bytes, const std::string& where) {
    if (bytes > 0) parts.push_back(absl::StrCat(Mib(bytes), " MiB ", where));
  };
  add(tiers.cache().bytes(), "of cache");
  add(tiers.cache().resident_bytes(), "resident");
  add(tiers.hot_bytes(), "hot");
  add(tiers.cold_bytes(), "cold");
  add(tiers.file_bytes(), "in the file");
  return "experts: " + absl::StrJoin(parts, ", ");
}

std::string DrawBar(const v1::MemoryBudget& memory, int64_t free_bytes) {
  const auto whole = static_cast<double>(std::max(free_bytes, memory.total_bytes()));
  std::string bar;
  const auto extend = [&](int64_t end_bytes, char mark) {
    bar.resize(std::lround(kBarWidth * static_cast<double>(end_bytes) / whole), mark);
  };
  extend(memory.weight_bytes(), '#');
  extend(memory.weight_bytes() + memory.kv_bytes(), '=');
  extend(memory.total_bytes(), '+');
  bar.resize(kBarWidth, '.');
  return "[" + bar + "]";
}

std::string DrawRanking(const v1::Plan& plan) {
  if (plan.subsets().empty()) return "";
  std::string text = "\nRanking, with each set's time for an agent's turn from assumed rates\n";
  for (int number = 1; number <= plan.subsets_size(); ++number) {
    if (number > kSubsetsDrawn && number != plan.subset()) continue;
    const v1::Subset& subset = plan.subsets(number - 1);
    absl::StrAppendFormat(
        &text, "%s %2d. GPU%s %s %9s  %s\n", number == plan.subset() ? "->" : "  ", number,
        subset.gpus_size() == 1 ? " " : "s", absl::StrJoin(subset.gpus(), ","),
        subset.request_seconds() > 0 ? FormatSeconds(subset.request_seconds()) : "",
        subset.reason());
  }
  if (plan.subsets_size() > kSubsetsDrawn) {
    absl::StrAppend(&text, "   --json lists all ", plan.subsets_size(), "\n");
  }
  return text + Lines("   left out: ", plan.left_out());
}

std::string DrawRanks(const v1::Plan& plan, const v1::Topology& topology) {
  std::string text = "\nPlan: " + DescribeSizes(plan) + "\n";
  for (int index = 0; const v1::RankPlan& rank : plan.ranks()) {
    const v1::MemoryBudget& memory = rank.memory();
    const v1::Gpu* gpu = FindGpu(OfHost(topology, rank.host()), rank.gpu());
    absl::StrAppendFormat(
        &text, "  rank %d: %s\n    %s %s\n", index++,
        DescribeHostOf(plan, rank) + DescribeDevice(rank, topology),
        DrawBar(memory, gpu != nullptr ? gpu->free_bytes() : rank.ram_share_bytes()),
        DescribeMemory(memory));
    if (rank.has_tiers()) absl::StrAppend(&text, "    ", DescribeTiers(rank), "\n");
  }
  return text + "     # weights  = KV  + other  . free\n";
}

std::string FormatFigure(double value, const std::string& unit) {
  if (unit == "s") return FormatSeconds(value);
  return unit == "bytes/s" ? FormatRate(value) : Rounded(value / 1e12) + " TOP/s";
}

std::string DrawPrediction(const v1::Prediction& prediction) {
  std::string text = "\nPredicted from the " + BasisOf(prediction) + " rates below\n";
  for (const v1::DecodeStep& step : prediction.decode_steps()) {
    absl::StrAppendFormat(&text, "  decoding after %d tokens: %s a token, %.0f tokens/s",
                          step.context(), FormatSeconds(step.seconds()), 1 / step.seconds());
    if (step.exchange_seconds() > 0) {
      absl::StrAppendFormat(&text, " (%s computing, %s exchanging)",
                            FormatSeconds(step.seconds() - step.exchange_seconds()),
                            FormatSeconds(step.exchange_seconds()));
    }
    text += "\n";
  }
  const int prompt = prediction.prompt_tokens();
  absl::StrAppendFormat(&text, "  a prompt of %d new tokens after %d: %s, %.0f tokens/s\n", prompt,
                        kConversationPerPromptToken * prompt,
                        FormatSeconds(prediction.prompt_seconds()),
                        prompt / prediction.prompt_seconds());
  absl::StrAppendFormat(&text,
                        "  an agent's turn, which is that prompt and a reply of %d tokens: %s\n",
                        prediction.reply_tokens(), FormatSeconds(prediction.request_seconds()));
  return text + DrawRates(prediction);
}

}  // namespace

std::string SummarisePlan(const v1::Plan& plan, const v1::Topology& topology) {
  std::string text = "plan: " + DescribeSizes(plan) + "\n";
  for (int index = 0; const v1::RankPlan& rank : plan.ranks()) {
    absl::StrAppendFormat(&text, "rank %d: %s; %s%s\n", index++,
                          DescribeHostOf(plan, rank) + DescribeDevice(rank, topology),
                          DescribeMemory(rank.memory()),
                          rank.has_tiers() ? "; " + DescribeTiers(rank) : "");
  }
  if (plan.subsets_size() > 1) {
    absl::StrAppendFormat(&text, "chose subset %d of %d: %s\n", plan.subset(), plan.subsets_size(),
                          plan.subsets(plan.subset() - 1).reason());
  }
  text += Lines("left out: ", plan.left_out());
  const v1::Prediction& prediction = plan.prediction();
  absl::StrAppendFormat(
      &text, "predicted from %s rates: decoding at %.0f tokens/s, an agent's turn in %s\n",
      BasisOf(prediction), 1 / prediction.decode_steps(0).seconds(),
      FormatSeconds(prediction.request_seconds()));
  return text + Lines("note: ", plan.notes());
}

std::string DrawPlan(const v1::Plan& plan, const v1::Topology& topology) {
  return DrawMachine(topology, GpuIndices(plan)) + DrawRanking(plan) + DrawRanks(plan, topology) +
         DrawPrediction(plan.prediction()) + (plan.notes().empty() ? "" : "\n") +
         Lines("note: ", plan.notes());
}

std::string DrawRates(const v1::Prediction& prediction) {
  struct Line {
    std::string kind;
    const v1::Figure* figure;
    double least, most;
  };
  std::vector<Line> lines;
  for (const v1::Figure& figure : prediction.figures()) {
    const std::string kind = figure.name().substr(0, figure.name().find(" of rank"));
    auto line = std::ranges::find_if(lines, [&](const Line& each) {
      return each.kind == kind && each.figure->measured() == figure.measured();
    });
    if (line == lines.end()) line = lines.insert(line, {kind, &figure, figure.value(), 0});
    line->least = std::min(line->least, figure.value());
    line->most = std::max(line->most, figure.value());
  }
  std::string text = "\nRates of a rank\n";
  for (const auto& [kind, figure, least, most] : lines) {
    const std::string low = FormatFigure(least, figure->unit());
    const std::string high = FormatFigure(most, figure->unit());
    absl::StrAppendFormat(&text, "  %-15s %-9s %s%s\n", kind,
                          figure->measured() ? "measured" : "assumed", low,
                          low == high ? "" : " to " + high);
  }
  return text;
}

std::string FormatSeconds(double seconds) {
  if (seconds >= 1) return Rounded(seconds) + " s";
  return seconds >= 1e-3 ? Rounded(seconds * 1e3) + " ms" : Rounded(seconds * 1e6) + " µs";
}

std::string FormatRate(double bytes_per_second) {
  return Rounded(bytes_per_second / 1e9) + " GB/s";
}

std::string BasisOf(const v1::Prediction& prediction) {
  return std::ranges::any_of(prediction.figures(), &v1::Figure::measured) ? "measured and assumed"
                                                                          : "assumed";
}

}  // namespace yoke
