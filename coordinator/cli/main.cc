// The command line of `yoke`.
#include <grpc/support/log.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/service/version.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr int kUsageError = 2;

// The options of `run` and `chat`.
struct ReplyOptions {
  std::optional<std::string> system;
  std::optional<std::string> prompt;
  float temperature = 0;
  std::optional<int> top_k;
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;
};

v1::GenerateRequest MakeRequest(const ReplyOptions& options) {
  v1::GenerateRequest request;
  for (const auto& [role, content] :
       {std::pair("system", options.system), std::pair("user", options.prompt)}) {
    if (!content) continue;
    v1::Message& message = *request.add_messages();
    message.set_role(role);
    message.set_content(ToValidUtf8(*content));
  }
  v1::Sampling& sampling = *request.mutable_sampling();
  sampling.set_temperature(options.temperature);
  if (options.top_k) sampling.set_top_k(*options.top_k);
  if (options.top_p) sampling.set_top_p(*options.top_p);
  if (options.min_p) sampling.set_min_p(*options.min_p);
  if (options.seed) sampling.set_seed(*options.seed);
  if (options.max_tokens) request.set_max_tokens(*options.max_tokens);
  return request;
}

CLI::Validator OneOf(const std::vector<std::string>& values) {
  const auto check = [values](const std::string& value) -> std::string {
    if (std::ranges::find(values, value) != values.end()) return "";
    return absl::StrCat(value, " is not supported; use ", absl::StrJoin(values, " or "));
  };
  return {check, ""};
}

CLI::Validator WholeNumber(int least, const std::vector<std::string>& words = {}) {
  const auto check = [=](const std::string& value) -> std::string {
    int number = 0;
    if (absl::SimpleAtoi(value, &number) && number >= least) return "";
    if (std::ranges::count(words, value) > 0) return "";
    return absl::StrCat(value, " is not supported; use a whole number of at least ", least,
                        words.empty() ? "" : ", or ", absl::StrJoin(words, ", or "));
  };
  return {check, ""};
}

// The service would refuse these too, but only after the model has loaded.
CLI::Validator Number(float least, float most, const std::string& wanted) {
  const auto check = [=](const std::string& value) -> std::string {
    float number = 0;
    if (absl::SimpleAtof(value, &number) && number >= least && number <= most) return "";
    return absl::StrCat(value, " is not supported; use ", wanted);
  };
  return {check, ""};
}

template <typename Count>
CLI::Option* AddCount(CLI::App& command, const std::string& name, Count& count, int least,
                      const std::string& help) {
  // CLI11's own conversion would read "010" as octal.
  const auto store = [&count](const std::string& value) { count = std::stoi(value); };
  return command.add_option_function<std::string>(name, store, help)
      ->type_name("N")
      ->check(WholeNumber(least));
}

template <typename Seconds>
void AddSeconds(CLI::App& command, const std::string& name, Seconds& seconds, float least,
                const std::string& help) {
  constexpr int kDay = 86400;
  command.add_option(name, seconds, help)
      ->type_name("SECONDS")
      ->check(Number(least, kDay, absl::StrCat("seconds from ", least, " to ", kDay)));
}

void AddRecoveryOptions(CLI::App& command, RecoveryOptions& options) {
  AddCount(command, "--max-restarts", options.max_restarts, 0,
           absl::StrCat("Restarts of the ranks in a row, with no useful work between them [",
                        options.max_restarts, "]"));
  AddSeconds(command, "--worker-timeout", options.worker_timeout_seconds, 0.5F,
             absl::StrCat("A worker that is silent for this long has failed [",
                          options.worker_timeout_seconds, "]"));
  AddSeconds(command, "--step-timeout", options.step_timeout_seconds, 0.5F,
             "So has a step that takes this long [120, or 900 on the CPU or from the file]");
}

void AddModelOptions(CLI::App& command, ModelOptions& options) {
  PlanOptions& plan = options.plan;
  command
      .add_option("MODEL", options.model,
                  "A GGUF file, a Hugging Face folder, owner/repo or owner/repo:QUANT")
      ->type_name("")
      ->required();
  command
      .add_option("--devices", plan.devices,
                  "GPUs by nvidia-smi index or UUID, as in 0,2 [the best ones]")
      ->type_name("cpu|LIST");
  const auto store_ranks = [&plan](const std::string& value) {
    plan.auto_ranks = value == "auto";
    if (!plan.auto_ranks) plan.ranks = std::stoi(value);
  };
  command
      .add_option_function<std::string>(
          "--ranks", store_ranks,
          "Worker processes [one for each of --devices; else 2 with two GPUs, or 1]")
      ->type_name("N|auto")
      ->check(WholeNumber(1, {"auto"}));
  AddCount(command, "--subset", plan.subset, 1, "The N-th best set of GPUs in `yoke plan` [1]");
  command.add_option("--split", plan.split, "How ranks share the model [auto]")
      ->type_name("auto|tensor|layer|expert")
      ->check(OneOf({"auto", "tensor", "layer", "expert"}));
  AddCount(command, "--context", plan.context, 1,
           "Most tokens in a sequence [the trained length, or the most that fits]");
  AddCount(command, "--parallel", plan.parallel, 1, "Most sequences in a step [up to 16]");
  AddCount(command, "--vram-mib", plan.vram_mib, 1, "VRAM for each rank [what is free]");
  AddCount(command, "--ram-mib", plan.ram_mib, 1, "RAM for all ranks together [what is free]");
  AddCount(command, "--conversation-cache-mib", plan.conversation_cache_mib, 0,
           "RAM for idle conversations [two contexts, where RAM allows]");
  const auto store_cold_node = [&plan](const std::string& value) {
    plan.auto_cold_node = value == "auto";
    if (!plan.auto_cold_node && value != "off") plan.cold_node = std::stoi(value);
  };
  command
      .add_option_function<std::string>("--cold-node", store_cold_node,
                                        "Another NUMA node, for idle conversations and the experts "
                                        "that a rank's own RAM cannot hold [off]")
      ->type_name("off|auto|N")
      ->check(WholeNumber(0, {"off", "auto"}));
  command
      .add_option(
          "--prompt-path", plan.prompt_path,
          "How prompts get the experts that are not in VRAM; shared needs the layer split [auto]")
      ->type_name("auto|cpu|own|borrowed|shared")
      ->check(OneOf({"auto", "cpu", "own", "borrowed", "shared"}));
  command.add_flag("--exact", plan.exact,
                   "Results that repeat to the bit: on GPUs, no expert runs on the CPU and no "
                   "prompt is reused. Holds only with --parallel 1, which it makes the default");
  AddCount(command, "--expert-cache-slots", plan.expert_cache_slots, 1,
           "For tests: a cache of N experts for each rank, even if all would fit [what fits]");
  command.add_option("--kv", "The type of the KV cache [f16]")
      ->type_name("f16")
      ->check(OneOf({"f16"}));
  command.add_option("--speculate", "Yoke does not draft tokens, so both mean none [auto]")
      ->type_name("auto|off")
      ->check(OneOf({"auto", "off"}));
}

void AddChatTemplate(CLI::App& command, ModelOptions& options) {
  command.add_option("--chat-template", options.chat_template, "A Jinja template [the model's]")
      ->type_name("FILE");
}

void AddReplyOptions(CLI::App& command, ReplyOptions& options) {
  const CLI::Validator fraction = Number(0, 1, "a number from 0 to 1");
  command.add_option("--system", options.system, "A system message");
  command
      .add_option("--temperature", options.temperature,
                  absl::StrCat("0 takes the most likely token [", options.temperature, "]"))
      ->type_name("X")
      ->check(Number(0, std::numeric_limits<float>::max(), "a number of at least 0"));
  AddCount(command, "--top-k", options.top_k, 0,
           "Draw among the N most likely tokens [the model's, or all]");
  command
      .add_option("--top-p", options.top_p,
                  "Draw among the best tokens that add up to X [the model's, or 1]")
      ->type_name("X")
      ->check(fraction);
  command
      .add_option("--min-p", options.min_p,
                  "Drop tokens under X times the best one's odds [the model's, or 0]")
      ->type_name("X")
      ->check(fraction);
  command.add_option("--seed", options.seed, "Makes sampling repeatable")->type_name("N");
  AddCount(command, "--max-tokens", options.max_tokens, 0,
           "Most tokens in a reply [until the context is full]");
}

void AddAddress(CLI::App& command, const std::string& name, std::string& address,
                const std::string& help) {
  command.add_option(name, address, absl::StrCat(help, " [", address, "]"))->type_name("HOST:PORT");
}

// Every failure reaches the user as a status, so gRPC's own account would only repeat it.
void QuietenGrpc() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

int Main(int argc, char** argv) {
  BlockStopSignals();
  QuietenGrpc();

  ModelOptions model;
  MachineOptions machine;
  DoctorOptions tests;
  Addresses addresses;
  ReplyOptions answer = {.temperature = 0};
  ReplyOptions conversation = {.temperature = 0.7F};
  bool json = false;
  absl::Status outcome;

  CLI::App app("Yoke serves mixture-of-experts language models.", "yoke");
  app.get_formatter()->column_width(28);
  app.set_version_flag("--version", absl::StrCat("yoke ", Version()), "Print the version and exit");
  app.require_subcommand(0, 1);

  CLI::App& serve = *app.add_subcommand("serve", "Serve a model over gRPC and HTTP");
  AddModelOptions(serve, model);
  AddChatTemplate(serve, model);
  AddRecoveryOptions(serve, model.recovery);
  AddAddress(serve, "--grpc", addresses.grpc, "Where to serve gRPC; port 0 picks one");
  AddAddress(serve, "--http", addresses.http, "Where to serve HTTP; port 0 picks one");
  serve.callback([&] { outcome = ServeCommand(model, addresses); });

  CLI::App& run = *app.add_subcommand("run", "Answer one prompt and exit");
  run.add_option("--prompt", answer.prompt, "The user's message")->required();
  AddModelOptions(run, model);
  AddChatTemplate(run, model);
  AddRecoveryOptions(run, model.recovery);
  AddReplyOptions(run, answer);
  run.callback([&] { outcome = RunCommand(model, MakeRequest(answer)); });

  CLI::App& plan = *app.add_subcommand("plan", "Print where a model would run, and exit");
  AddModelOptions(plan, model);
  plan.add_option("--topology", machine.topology,
                  "Another machine: a dump of `yoke doctor`, hwloc XML or `nvidia-smi topo -m`")
      ->type_name("FILE");
  AddCount(plan, "--gpu-mib", machine.gpu_mib, 1, "VRAM of a GPU where FILE gives none [24576]")
      ->needs("--topology");
  plan.add_flag("--json", json, "Print the plan as Protobuf JSON");
  plan.callback([&] { outcome = PlanCommand(model, machine, json); });

  CLI::App& doctor = *app.add_subcommand("doctor", "Test the GPUs, links, NUMA nodes and limits");
  doctor.add_option("--devices", tests.devices, "What to run test ranks on [every GPU]")
      ->type_name("cpu|LIST");
  doctor.add_option("--dump", tests.dump, "Save the report, for `yoke plan --topology`")
      ->type_name("FILE");
  doctor.add_flag("--json", json, "Print the report as Protobuf JSON");
  doctor.callback([&] { outcome = DoctorCommand(tests, json); });

  CLI::App& chat = *app.add_subcommand("chat", "Talk to a running server, a line at a time");
  AddAddress(chat, "--grpc", addresses.grpc, "The server");
  AddReplyOptions(chat, conversation);
  chat.callback([&] { outcome = ChatCommand(addresses.grpc, MakeRequest(conversation)); });

  CLI::App& status = *app.add_subcommand("status", "Print the state of a running server");
  AddAddress(status, "--grpc", addresses.grpc, "The server");
  status.add_flag("--json", json, "Print the status as Protobuf JSON");
  status.callback([&] { outcome = StatusCommand(addresses.grpc, json); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    Log(absl::StrCat("error: ", error.what(), " (see --help)"));
    return kUsageError;
  }
  if (app.get_subcommands().empty()) {
    std::fputs(app.help().c_str(), stderr);
    return kUsageError;
  }
  ClearProgress();
  // A signal that is sent to the workers too may end one of them before it is seen here.
  if (outcome.ok() || absl::IsCancelled(outcome) || WasStopped()) return EXIT_SUCCESS;
  Log(absl::StrCat("error: ", outcome.message()));
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  try {
    return yoke::Main(argc, argv);
  } catch (const std::exception& error) {
    yoke::Log(absl::StrCat("error: ", error.what()));
    return EXIT_FAILURE;
  }
}
