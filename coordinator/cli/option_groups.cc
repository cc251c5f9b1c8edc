#include "coordinator/cli/option_groups.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <limits>
#include <nlohmann/json.hpp>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

std::string WithDefault(const std::string& help, const absl::AlphaNum& value) {
  return absl::StrCat(help, " [", value, "]");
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

void AddAddress(CLI::App& command, const std::string& name, std::string& address,
                const std::string& help) {
  command.add_option(name, address, WithDefault(help, address))->type_name("HOST:PORT");
}

void AddFile(CLI::App& command, const std::string& name, std::optional<std::string>& path,
             const std::string& help) {
  command.add_option(name, path, help)->type_name("FILE");
}

CLI::Option* AddCounts(CLI::App& command, const std::string& name, std::vector<int>& counts,
                       int most, const std::string& help) {
  const auto store = [name, most, &counts](const std::string& list) {
    counts.clear();
    if (list == "none") return;
    for (const auto word : absl::StrSplit(list, ',')) {
      int& count = counts.emplace_back();
      if (absl::SimpleAtoi(word, &count) && count >= 1 && count <= most) continue;
      throw CLI::ValidationError(
          name, absl::StrCat(list, " is not supported; use numbers from 1 to ", most,
                             " with commas between, or none"));
    }
  };
  return command
      .add_option_function<std::string>(
          name, store, WithDefault(help, counts.empty() ? "none" : absl::StrJoin(counts, ",")))
      ->type_name("LIST");
}

void AddInstance(CLI::App& command, std::optional<std::string>& instance) {
  command
      .add_option("--instance", instance,
                  "One of several servers on this machine: its RAM follows its share of the GPUs, "
                  "and a number is added to the default ports")
      ->type_name("NAME");
}

void AddClusterKey(CLI::App& command, std::optional<std::string>& path) {
  AddFile(command, "--cluster-key-file", path,
          "The secret that all hosts share [systemd's credential cluster-key]");
}

void AddSampling(CLI::App& command, v1::Sampling& sampling) {
  using Sampling = v1::Sampling;
  const auto add = [&](const char* name, void (Sampling::*set)(float), const CLI::Validator& range,
                       const std::string& help) {
    command.add_option_function<float>(name, std::bind_front(set, &sampling), help)
        ->type_name("X")
        ->check(range);
  };
  const CLI::Validator fraction = Number(0, 1, "a number from 0 to 1");
  const CLI::Validator penalty = Number(-2, 2, "a number from -2 to 2");
  add("--temperature", &Sampling::set_temperature,
      Number(0, std::numeric_limits<float>::max(), "a number of at least 0"),
      WithDefault("0 takes the most likely token", sampling.has_temperature()
                                                       ? absl::StrCat(sampling.temperature())
                                                       : "the model's, or 1"));
  const auto store_top_k = [&sampling](const std::string& k) { sampling.set_top_k(std::stoi(k)); };
  command
      .add_option_function<std::string>("--top-k", store_top_k,
                                        "Draw among the N most likely tokens [the model's, or all]")
      ->type_name("N")
      ->check(WholeNumber(0));
  add("--top-p", &Sampling::set_top_p, fraction,
      "Draw among the best tokens that add up to X [the model's, or 1]");
  add("--min-p", &Sampling::set_min_p, fraction,
      "Drop tokens under X times the best one's odds [the model's, or 0]");
  add("--repetition-penalty", &Sampling::set_repetition_penalty,
      Number(0.01F, 100, "a number from 0.01 to 100"),
      "Divides the logits of earlier tokens [the model's, or 1]");
  add("--presence-penalty", &Sampling::set_presence_penalty, penalty,
      "Is taken from the logit of each token in the reply [0]");
  add("--frequency-penalty", &Sampling::set_frequency_penalty, penalty,
      "The same, for each time that it is there [0]");
}

// Yoke makes the folder, so a value that was not meant as one would store users' text by surprise.
void AddConversationDir(CLI::App& command, decltype(ModelOptions::conversation_dir)& folder) {
  const auto store = [&folder](const std::string& value) {
    if (value.empty() || value.starts_with('~') || value == "true" || value == "on") {
      throw CLI::ValidationError("--conversation-dir", '"' + value + "\" is no folder's full path");
    }
    folder.reset();
    if (value != "off" && value != "false" && value != "none") folder = value;
  };
  command
      .add_option_function<std::string>(
          "--conversation-dir", store,
          "Keep conversations in this folder, so that they outlast a restart [off]")
      ->type_name("DIR|off");
}

// `form` is NAME= and what the file is.
void AddNamedFiles(CLI::App& command, const std::string& option, std::vector<NamedFile>& files,
                   const std::string& form, const std::string& help) {
  const auto store = [=, &files](const std::vector<std::string>& values) {
    files.clear();
    for (const std::string& value : values) {
      std::pair<std::string, std::string> parts = absl::StrSplit(value, absl::MaxSplits('=', 1));
      auto& [name, file] = parts;
      absl::StripAsciiWhitespace(&name);
      absl::StripAsciiWhitespace(&file);
      if (file.size() > 1 && file.starts_with('"') && file.ends_with('"')) {
        file = file.substr(1, file.size() - 2);  // As a settings file may have it.
      }
      if (name.empty() || file.empty()) {
        throw CLI::ValidationError(option, absl::StrCat(value, " is not supported; use ", form));
      }
      files.push_back({name, file});
    }
  };
  command.add_option_function<std::vector<std::string>>(option, store, help + ". May be repeated")
      ->type_name(form)
      ->allow_extra_args(false);
}

void AddModelChoice(CLI::App& command, ServeOptions& options) {
  command.add_option("--alias", options.alias, "The model's name in the APIs [that of its file]")
      ->type_name("NAME");
  AddNamedFiles(command, "--add-model", options.added_models, "NAME=MODEL",
                "A further model, which is swapped in when a request names it");
  AddNamedFiles(command, "--add-mmproj", options.added_mmprojs, "NAME=FILE",
                "As --mmproj, for a further model");
  AddNamedFiles(command, "--add-mtp", options.added_mtps, "NAME=FILE",
                "As --mtp, for a further model");
  AddSeconds(command, "--idle-unload", options.idle_unload_seconds, 0.1F,
             "Free the GPUs after this long without a request; the next one reloads [never]");
}

void AddRequestDefaults(CLI::App& command, ServeOptions& options) {
  AddSampling(command, options.sampling);
  const auto check = [](const std::string& text) {
    return std::string(ParseJsonObject(text, "the value").status().message());
  };
  command
      .add_option("--chat-template-kwargs", options.chat_template_kwargs,
                  "Variables for the chat template, as in {\"enable_thinking\": false}")
      ->type_name("JSON")
      ->check(CLI::Validator(check, ""));
}

}  // namespace

void AddModelOptions(CLI::App& command, ModelOptions& options) {
  PlanOptions& plan = options.plan;
  command
      .add_option("MODEL", options.model,
                  "A GGUF file, a Hugging Face folder, owner/repo or owner/repo:QUANT")
      ->type_name("");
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
      ->type_name("auto|tensor|layer|expert|hybrid")
      ->check(OneOf({"auto", "tensor", "layer", "expert", "hybrid"}));
  command.add_option("--exchange", plan.exchange, "nccl turns off the direct all-reduce [auto]")
      ->type_name("auto|nccl")
      ->check(OneOf({"auto", "nccl"}));
  AddCount(command, "--context", plan.context, 1,
           "Most tokens in a sequence [the trained length up to 262144, as memory allows]");
  AddCount(command, "--parallel", plan.parallel, 1, "Most sequences in a step [up to 16]");
  AddCount(command, "--vram-mib", plan.vram_mib, 1, "VRAM for each rank [what is free]");
  AddCount(command, "--ram-mib", plan.ram_mib, 1,
           "RAM for all ranks' weights, pools and buffers [what is free]");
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
  const auto store_kv = [&plan](const std::string& value) { plan.kv_int8 = value == "int8"; };
  command
      .add_option_function<std::string>(
          "--kv", store_kv,
          "The type of the KV cache; int8 nearly halves it, but slows CPU ranks [f16]")
      ->type_name("f16|int8")
      ->check(OneOf({"f16", "int8"}));
  command
      .add_option("--speculate", plan.speculate,
                  "Drafts a lone reply's tokens with the model's MTP head, or from the context: "
                  "auto where that pays, on even where it loses [auto]")
      ->type_name("auto|on|off")
      ->check(OneOf({"auto", "on", "off"}));
  command
      .add_option(
          "--mtp", options.mtp,
          "The MTP head: a GGUF file or a hub name; auto looks in and beside the model [auto]")
      ->type_name("auto|off|FILE");
  command
      .add_option(
          "--mmproj", options.mmproj,
          "The vision encoder: a GGUF file or a hub name; auto looks beside the model [auto]")
      ->type_name("auto|off|FILE");
  AddCount(command, "--image-tokens", plan.image_tokens, 1,
           WithDefault("Most tokens for an image; a larger one is scaled down", plan.image_tokens));
}

void AddAnsweringOptions(CLI::App& command, ModelOptions& options) {
  RecoveryOptions& recovery = options.recovery;
  AddFile(command, "--chat-template", options.chat_template, "A Jinja template [the model's]");
  AddCount(command, "--max-restarts", recovery.max_restarts, 0,
           WithDefault("Restarts of the ranks in a row, with no useful work between them",
                       recovery.max_restarts));
  AddSeconds(command, "--worker-timeout", recovery.worker_timeout_seconds, 0.5F,
             WithDefault("A worker that is silent for this long has failed",
                         recovery.worker_timeout_seconds));
  AddSeconds(command, "--step-timeout", recovery.step_timeout_seconds, 0.5F,
             "So has a step that takes this long [120, or 900 on the CPU or from the file]");
}

void AddMachineOptions(CLI::App& command, MachineOptions& options) {
  AddFile(command, "--topology", options.topology,
          "Another machine: a dump of `yoke doctor`, hwloc XML or `nvidia-smi topo -m`");
  AddCounts(command, "--gpu-mib", options.gpu_mib, kMaxMib,
            "VRAM of all GPUs, or of each, in place of 24576 where FILE gives no size")
      ->needs("--topology");
}

void AddServeOptions(CLI::App& command, ModelOptions& model, Addresses& addresses,
                     ServeOptions& options) {
  AddAddress(command, "--grpc", addresses.grpc, "Where to serve gRPC; port 0 picks one");
  AddAddress(command, "--http", addresses.http, "Where to serve HTTP; port 0 picks one");
  AddInstance(command, model.instance);
  AddFile(command, "--api-key-file", options.api_key_file,
          "The key that both APIs need [systemd's credential api-key, or none]");
  command.add_flag("--no-auth", options.no_auth, "Serve other machines without a key");
  command
      .add_option("--cors-origin", options.cors_origins,
                  "Let this origin's web pages in. May be repeated, or be a list with commas")
      ->type_name("ORIGIN")
      ->delimiter(',')
      ->allow_extra_args(false);
  AddModelChoice(command, options);
  AddRequestDefaults(command, options);
  AddFile(command, "--tls-cert", options.tls_cert, "A PEM certificate, for gRPC only");
  AddFile(command, "--tls-key", options.tls_key, "Its private key");
  AddCount(command, "--max-queue", model.max_queue, 0,
           WithDefault("Requests that may wait for a slot", *model.max_queue));
  AddConversationDir(command, model.conversation_dir);
  AddCount(command, "--conversation-disk-mib", model.conversation_disk_mib, 1,
           WithDefault("The most that they take there", model.conversation_disk_mib));
  AddCount(command, "--max-connections", options.max_connections, 1,
           WithDefault("HTTP connections, and as many gRPC calls", options.max_connections))
      ->check(Number(1, 100'000, "at most 100000"));
  AddSeconds(command, "--header-timeout", options.header_timeout_seconds, 0.5F,
             WithDefault("For a request's header to arrive", options.header_timeout_seconds));
  AddSeconds(command, "--client-timeout", options.client_timeout_seconds, 0.5F,
             WithDefault("For its body, and for a client to read more of its reply",
                         options.client_timeout_seconds));
  AddSeconds(command, "--drain-timeout", options.drain_timeout_seconds, 0,
             WithDefault("For open requests to end after SIGTERM", options.drain_timeout_seconds));
  AddCount(command, "--hosts", options.cluster.hosts, 1,
           "Machines that share the model; the others run `yoke join` [1]");
  command.add_option("--cluster", options.cluster.address, "Where they join, on a trusted network")
      ->type_name("HOST:PORT");
  AddClusterKey(command, options.cluster.key_file);
}

void AddJoinOptions(CLI::App& command, JoinOptions& options) {
  command.add_option("ADDR,--cluster", options.address, "The server's --cluster")
      ->type_name("HOST:PORT");
  AddClusterKey(command, options.key_file);
  command
      .add_option("--model", options.model,
                  "This host's copy of the model [the server's path or hub name]")
      ->type_name("MODEL");
  command
      .add_option("--devices", options.devices,
                  "GPUs by nvidia-smi index or UUID [all usable ones; cpu if the server's is]")
      ->type_name("cpu|LIST");
}

void AddClientOptions(CLI::App& command, Addresses& addresses, std::optional<std::string>& instance,
                      ClientOptions& options) {
  AddAddress(command, "--grpc", addresses.grpc, "The server");
  command
      .add_option("--instance", instance, "The server's number, which is added to the default port")
      ->type_name("NUMBER");
  AddFile(command, "--api-key-file", options.api_key_file, "The server's key, if it has one");
  AddFile(command, "--tls-ca", options.tls_ca, "Use TLS, and trust these PEM certificates");
}

void AddReplyOptions(CLI::App& command, ReplyOptions& options) {
  command.add_option("--system", options.system, "A system message");
  AddSampling(command, options.sampling);
  command.add_option("--seed", options.seed, "Makes sampling repeatable")->type_name("N");
  AddCount(command, "--max-tokens", options.max_tokens, 0,
           "Most tokens in a reply [until the context is full]");
}

void AddBenchOptions(CLI::App& command, BenchOptions& options) {
  AddCounts(command, "--prefill", options.prefill, kMaxContext, "Lengths of prompts to time");
  AddCounts(command, "--depth", options.depth, kMaxContext, "Lengths of prompts to decode after");
  AddCounts(command, "--streams", options.streams, kMaxParallel, "Numbers of streams at once");
  AddCount(command, "--tokens", options.tokens, 2, WithDefault("In each reply", options.tokens));
  AddCount(command, "--runs", options.runs, 1, WithDefault("Of each case", options.runs));
  command.add_flag("--splits", options.splits,
                   "Time one rank and each split, beside the predictions");
}

}  // namespace yoke
