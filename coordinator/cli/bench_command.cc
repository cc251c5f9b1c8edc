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
#include "absl/strings/str_split.h"
#include "common/base/blocking_queue.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/loading.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/plan/describe.h"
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

absl::StatusOr<std::string> MeasureRow(Bench& bench, const Case& which, int runs, int context) {
  if (which.context > context) {
    return absl::StrFormat("| `%s` | needs --context %d | | |\n", which.name, which.context);
  }
  Log("measuring " + which.name);
  std::vector<double> rates(runs);
  for (double& rate : rates) {
    ASSIGN_OR_RETURN(rate, std::invoke(which.run, bench, which.argument));
  }
  std::ranges::sort(rates);
  return absl::StrFormat("| `%s` | %.1f | %.1f | %.1f |\n", which.name,
                         (rates[runs / 2] + rates[(runs - 1) / 2]) / 2, rates.front(),
                         rates.back());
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

// As an indented block of Markdown, which no name in it can end.
std::string DescribeSetting(const Service& service) {
  const v1::StatusResponse status = service.Status();
  const v1::Topology topology = service.Topology();
  std::string text = absl::StrFormat("Yoke %s\nmodel: %s\nprocessor: %s\n%s%s", status.version(),
                                     status.model(), ProcessorName(), DrawMachine(topology),
                                     SummarisePlan(status.plan(), topology));
  if (status.has_experts()) text += DescribeTraffic(status.experts().traffic());
  std::string block;
  for (const auto line : absl::StrSplit(text, absl::ByAnyChar("\r\n"), absl::SkipEmpty())) {
    absl::StrAppend(&block, "    ", line, "\n");
  }
  return block;
}

}  // namespace

absl::Status BenchCommand(ModelOptions model_options, const BenchOptions& options) {
  model_options.logs_requests = false;
  model_options.max_queue.reset();
  model_options.recovery.max_restarts = 0;  // A restart would spoil a figure.
  Service service(ModelName(model_options.model));
  ASSIGN_OR_RETURN(const LoadedModel model, LoadModel(model_options, service));
  const SchedulerLimits limits = SchedulerLimits::For(service.Status().plan());
  Bench bench(*model.engine, limits.vocabulary, options.tokens);

  const std::vector<Case> cases = ListCases(options);
  if (cases[0].context <= limits.context) RETURN_IF_ERROR(bench.Decode(kShortPrompt).status());
  std::string table = "| Tokens/s | Median | Least | Most |\n| --- | ---: | ---: | ---: |\n";
  for (const Case& which : cases) {
    ASSIGN_OR_RETURN(const std::string row, MeasureRow(bench, which, options.runs, limits.context));
    table += row;
  }
  return Print(absl::StrFormat(
      "%s\n%s\nRuns of each case: %d, with random prompts and replies of %d tokens.\n",
      DescribeSetting(service), table, options.runs, options.tokens));
}

}  // namespace yoke
