// The method is that of tests/bench/measure.py, but without HTTP.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <random>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/base/blocking_queue.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/loading.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/plan/cost_model.h"
#include "coordinator/plan/describe.h"
#include "coordinator/plan/placement.h"
#include "coordinator/plan/splits.h"
#include "coordinator/scheduler/expert_traffic.h"
#include "coordinator/scheduler/scheduler.h"
#include "coordinator/topology/drawing.h"

namespace yoke {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kShortPrompt = 32;

double PerSecond(int tokens, Clock::duration time) {
  return tokens / std::chrono::duration<double>(time).count();
}

// Each method runs one case once, and gives tokens a second.
class Bench {
 public:
  Bench(Engine& engine, int vocabulary, int reply_tokens)
      : engine_(engine), vocabulary_(vocabulary), reply_tokens_(reply_tokens) {}

  absl::StatusOr<double> Decode(int depth) {
    ASSIGN_OR_RETURN(const Times times, Run(1, depth, reply_tokens_));
    return PerSecond(reply_tokens_ - 1, times.last_token - times.first_token);
  }

  absl::StatusOr<double> Prefill(int length) {
    ASSIGN_OR_RETURN(const Times times, Run(1, length, 1));
    return PerSecond(length, times.first_token - times.start);
  }

  absl::StatusOr<double> Streams(int count) {
    ASSIGN_OR_RETURN(const Times times, Run(count, kShortPrompt, reply_tokens_));
    return PerSecond(count * reply_tokens_, times.last_token - times.start);
  }

 private:
  struct Times {
    Clock::time_point start, first_token, last_token;
  };

  struct Arrival {
    Clock::time_point time;
    TokenUpdate update;
  };

  // Runs of neighbouring ids, which the benchmark's own model takes for topics.
  TokenRequest NewRequest(int length, int max_tokens) {
    constexpr int kTopicIds = 32;
    constexpr int kTopicTokens = 10;
    TokenRequest request{.max_tokens = max_tokens, .sampling = {.top_k = 40, .seed = random_()}};
    for (uint64_t topic = 0; std::ssize(request.prompt) < length;) {
      if (request.prompt.size() % kTopicTokens == 0) topic = random_() * kTopicIds;
      request.prompt.push_back(static_cast<int32_t>((topic + random_() % kTopicIds) % vocabulary_));
    }
    return request;
  }

  absl::StatusOr<Times> Run(int requests, int length, int max_tokens) {
    const auto arrivals = std::make_shared<BlockingQueue<Arrival>>();
    Times times{.start = Clock::now(), .first_token = Clock::time_point::max()};
    for (int i = 0; i < requests; ++i) {
      const TokenSink sink = [arrivals](TokenUpdate update) {
        arrivals->Push({Clock::now(), std::move(update)});
      };
      RETURN_IF_ERROR(engine_.Submit(NewRequest(length, max_tokens), sink).status());
    }
    while (requests > 0) {
      RETURN_IF_ERROR(CheckForStop());
      const std::optional<Arrival> arrival = arrivals->PopWithin(kClientCheckInterval);
      if (!arrival) continue;
      RETURN_IF_ERROR(arrival->update.failure);
      times.first_token = std::min(times.first_token, arrival->time);
      times.last_token = arrival->time;
      if (arrival->update.ending) --requests;
    }
    return times;
  }

  Engine& engine_;
  const int vocabulary_;
  const int reply_tokens_;
  std::mt19937 random_{0};
};

struct Case {
  std::string name;
  absl::StatusOr<double> (Bench::*run)(int);
  int argument;
  int64_t context;  // That it needs.
};

std::vector<Case> ListCases(const BenchOptions& options) {
  const int64_t reply = options.tokens;
  std::vector<Case> cases = {{"decode", &Bench::Decode, kShortPrompt, kShortPrompt + reply}};
  for (const int length : options.prefill) {
    cases.push_back({absl::StrCat("prefill_", length), &Bench::Prefill, length, length + 1LL});
  }
  for (const int depth : options.depth) {
    cases.push_back({absl::StrCat("decode_at_", depth), &Bench::Decode, depth, depth + reply});
  }
  for (const int count : options.streams) {
    cases.push_back(
        {absl::StrCat("streams_", count), &Bench::Streams, count, kShortPrompt + reply});
  }
  return cases;
}

// What one load of the model gave.
struct Measurement {
  v1::StatusResponse status;
  v1::Topology topology;
  std::vector<std::vector<double>> rates;  // Of each case, sorted. None if it exceeds the context.
};

absl::StatusOr<Measurement> Measure(const ModelOptions& model_options,
                                    const BenchOptions& options) {
  Service service(ModelName(model_options.model));
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(model_options, service));
  const SchedulerLimits limits = SchedulerLimits::For(service.Status().plan());
  Bench bench(*model.engine, limits.vocabulary, options.tokens);
  const std::vector<Case> cases = ListCases(options);
  if (cases[0].context <= limits.context) RETURN_IF_ERROR(bench.Decode(kShortPrompt).status());
  std::vector<std::vector<double>> all_rates;
  for (const Case& which : cases) {
    std::vector<double>& rates = all_rates.emplace_back();
    if (which.context > limits.context) continue;
    Log("measuring " + which.name);
    while (std::ssize(rates) < options.runs) {
      ASSIGN_OR_RETURN(rates.emplace_back(), std::invoke(which.run, bench, which.argument));
    }
    std::ranges::sort(rates);
  }
  return Measurement{service.Status(), service.Topology(), std::move(all_rates)};
}

double Median(const std::vector<double>& sorted) {
  return (sorted[sorted.size() / 2] + sorted[(sorted.size() - 1) / 2]) / 2;
}

std::string ProcessorName() {
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with("model name")) {
      return std::string(absl::StripAsciiWhitespace(line.substr(line.find(':') + 1)));
    }
  }
  return "unknown";
}

// An indented block of Markdown, which no name in it can end.
std::string Block(const std::string& text) {
  std::string block;
  for (const auto line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    absl::StrAppend(&block, "    ", line, "\n");
  }
  return block;
}

std::string DescribeMachine(const Measurement& run) {
  return absl::StrFormat("Yoke %s\nmodel: %s\nprocessor: %s\n%s", run.status.version(),
                         run.status.model(), ProcessorName(), DrawMachine(run.topology));
}

std::string DescribePlan(const Measurement& run) {
  return SummarisePlan(run.status.plan(), run.topology) +
         (run.status.has_experts() ? DescribeTraffic(run.status.experts().traffic()) + "\n" : "");
}

absl::StatusOr<std::string> ReportOnePlan(const ModelOptions& model, const BenchOptions& options) {
  ASSIGN_OR_RETURN(const Measurement run, Measure(model, options));
  std::string table = "| Tokens/s | Median | Least | Most |\n| --- | ---: | ---: | ---: |\n";
  for (size_t i = 0; const Case& which : ListCases(options)) {
    const std::vector<double>& rates = run.rates[i++];
    table += rates.empty()
                 ? absl::StrFormat("| `%s` | needs --context %d | | |\n", which.name, which.context)
                 : absl::StrFormat("| `%s` | %.1f | %.1f | %.1f |\n", which.name, Median(rates),
                                   rates.front(), rates.back());
  }
  return Block(DescribeMachine(run) + DescribePlan(run)) + "\n" + table;
}

// Each case's median, and its prediction if the cost model has one.
std::string CompareCases(const PlanInputs& inputs, const Measurement& run,
                         const BenchOptions& options) {
  const v1::Plan& plan = run.status.plan();
  std::string cells;
  for (size_t i = 0; const Case& which : ListCases(options)) {
    const std::vector<double>& rates = run.rates[i++];
    if (rates.empty()) {
      absl::StrAppend(&cells, " needs --context ", which.context, " |");
      continue;
    }
    absl::StrAppendFormat(&cells, " %.1f", Median(rates));
    if (which.run == &Bench::Decode) {
      const int middle = which.argument + options.tokens / 2;
      absl::StrAppendFormat(&cells, " (%.1f)", 1 / PredictDecodeSeconds(inputs, plan, middle));
    } else if (which.run == &Bench::Prefill) {
      absl::StrAppendFormat(&cells, " (%.1f)",
                            which.argument / PredictPrefillSeconds(inputs, plan, which.argument));
    }
    cells += " |";
  }
  return cells;
}

// On the ranks that `serve` would use, or on two if that is one.
absl::StatusOr<PlannedModel> PlanSeveralRanks(ModelOptions options) {
  ASSIGN_OR_RETURN(PlannedModel usual, PlanModel(options, {}));
  if (usual.machine.plan.ranks_size() > 1) return usual;
  options.plan.ranks = 2;
  options.plan.auto_ranks = false;
  absl::StatusOr<PlannedModel> pair = PlanModel(options, {});
  if (pair.ok()) return pair;
  return absl::Status(pair.status().code(),
                      absl::StrCat("--splits needs two ranks: ", pair.status().message()));
}

ModelOptions OnFirstRanksOf(const v1::Plan& plan, int ranks, ModelOptions options) {
  std::vector<int> gpus = GpuIndices(plan);
  gpus.resize(ranks);
  options.plan.devices = OnGpus(plan) ? absl::StrJoin(gpus, ",") : "cpu";
  options.plan.ranks = ranks;
  options.plan.auto_ranks = false;
  options.plan.subset.reset();
  return options;
}

absl::StatusOr<std::string> ReportSplits(ModelOptions model, const BenchOptions& options) {
  model.plan.split = model.plan.exchange = "auto";
  if (model.plan.speculate == "auto") model.plan.speculate = "off";
  ASSIGN_OR_RETURN(const PlannedModel planned, PlanSeveralRanks(model));
  const v1::Plan& usual = planned.machine.plan;
  std::vector<std::pair<std::string, ModelOptions>> rows = {
      {"one rank", OnFirstRanksOf(usual, 1, model)}};
  for (const std::string_view split : kSplits) {
    model.plan.split = split;
    rows.emplace_back(absl::StrFormat("%s on %d ranks%s", model.plan.split, usual.ranks_size(),
                                      split == usual.split() ? " (auto)" : ""),
                      OnFirstRanksOf(usual, usual.ranks_size(), model));
    if (!OnGpus(usual) || split == "layer") continue;  // Sends always take NCCL.
    rows.emplace_back(model.plan.split + " with --exchange nccl", rows.back().second);
    rows.back().second.plan.exchange = "nccl";
  }

  std::string table = "| Tokens/s, measured (predicted) |";
  std::string rule = "| --- |";
  for (const Case& which : ListCases(options)) {
    absl::StrAppend(&table, " `", which.name, "` |");
    rule += " ---: |";
  }
  absl::StrAppend(&table, "\n", rule, "\n");
  std::string machine, plans;
  absl::Status failure;
  for (const auto& [name, row_options] : rows) {
    Log("loading " + name);
    absl::StatusOr<Measurement> run = Measure(row_options, options);
    RETURN_IF_ERROR(CheckForStop());
    if (!run.ok()) {
      failure.Update(run.status());
      absl::StrAppend(&plans, "== ", name, "\nfailed: ", run.status().message(), "\n");
      continue;
    }
    // A start with a named split measures no rates, and its advice would only repeat the table.
    const PlanInputs inputs{planned.machine.topology, planned.model, row_options.plan,
                            planned.machine.rates};
    v1::Plan& plan = *run->status.mutable_plan();
    *plan.mutable_prediction() = Predict(inputs, plan);
    plan.clear_notes();
    machine = DescribeMachine(*run);
    absl::StrAppend(&plans, "== ", name, "\n", DescribePlan(*run));
    absl::StrAppend(&table, "| ", name, " |", CompareCases(inputs, *run, options), "\n");
  }
  if (machine.empty()) return failure;
  return Block(machine + plans + DrawRates(usual.prediction())) + "\n" + table;
}

}  // namespace

absl::Status BenchCommand(ModelOptions model_options, const BenchOptions& options) {
  model_options.logs_requests = false;
  model_options.max_queue.reset();
  model_options.recovery.max_restarts = 0;  // A restart would spoil a figure.
  ASSIGN_OR_RETURN(const std::string report, options.splits
                                                 ? ReportSplits(model_options, options)
                                                 : ReportOnePlan(model_options, options));
  return Print(
      absl::StrFormat("%s\nRuns of each case: %d, with random prompts and replies of %d tokens.\n",
                      report, options.runs, options.tokens));
}

}  // namespace yoke
