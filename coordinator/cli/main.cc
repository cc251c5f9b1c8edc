// The command line of `yoke`.
#include <grpc/support/log.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <system_error>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/cli/commands.h"
#include "coordinator/cli/config_file.h"
#include "coordinator/cli/console.h"
#include "coordinator/cli/foreign_flags.h"
#include "coordinator/cli/option_groups.h"
#include "coordinator/cli/stop_signals.h"
#include "coordinator/memory/memory_guard.h"
#include "coordinator/service/version.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

absl::StatusOr<std::string> WithPipedInput(std::string text) {
  if (isatty(STDIN_FILENO) == 0) {
    ASSIGN_OR_RETURN(const std::string input, ReadStandardInput());
    text.append(text.empty() || input.empty() ? "" : "\n\n").append(input);
  }
  if (text.empty()) throw CLI::ValidationError("there is no prompt: give TEXT, or pipe one in");
  return text;
}

constexpr int kUsageError = 2;

v1::GenerateRequest MakeRequest(const ReplyOptions& options) {
  v1::GenerateRequest request;
  for (const auto& [role, content] :
       {std::pair("system", options.system), std::pair("user", options.prompt)}) {
    if (!content) continue;
    v1::Message& message = *request.add_messages();
    message.set_role(role);
    message.set_content(ToValidUtf8(*content));
  }
  *request.mutable_sampling() = options.sampling;
  if (options.seed) request.mutable_sampling()->set_seed(*options.seed);
  if (options.max_tokens) request.set_max_tokens(*options.max_tokens);
  return request;
}

// The options that a file can set, by their keys there.
std::map<std::string, CLI::Option*> OptionsByKey(CLI::App& command) {
  std::map<std::string, CLI::Option*> options;
  for (CLI::Option* option : command.get_options()) {
    options[option->get_lnames().empty() ? "model" : option->get_lnames().front()] = option;
  }
  options.erase("help");
  options.erase("config");
  return options;
}

// Sets the options that the command line has left alone. Other commands can read a server's file,
// and pass over what only `serve` knows.
void ApplyConfigFile(const std::string& path, CLI::App& command, CLI::App& serve) {
  std::map<std::string, CLI::Option*> options = OptionsByKey(command);
  std::erase_if(options, [](const auto& entry) { return entry.second->count() > 0; });
  ConfigKeys keys;
  for (CLI::App* app : {&command, &serve}) {
    for (const auto& [key, option] : OptionsByKey(*app)) {
      keys.emplace(key, ConfigKey{.may_repeat = option->get_expected_max() > 1});
    }
  }
  const absl::StatusOr<std::vector<Setting>> settings = ReadConfigFile(path, keys);
  if (!settings.ok()) throw CLI::ValidationError(std::string(settings.status().message()));
  for (const Setting& setting : *settings) {
    const auto entry = options.find(setting.key);
    if (entry == options.end()) continue;
    CLI::Option& option = *entry->second;
    const std::string lower = absl::AsciiStrToLower(setting.value);
    if (option.get_expected_max() == 0 && lower != "true" && lower != "false") {
      throw CLI::ValidationError(setting.place, setting.key + " must be true or false");
    }
    try {
      option.add_result(setting.value);
      option.run_callback();
    } catch (const CLI::ParseError& error) {
      throw CLI::ValidationError(setting.place, error.what());
    }
  }
}

// Moves the default ports, so that instances which start together need not agree on anything.
void ApplyInstance(const std::string& name, CLI::App& command, Addresses& addresses) {
  constexpr int kMostInstances = 999;
  for (const auto& [key, address] :
       {std::pair{"grpc", &addresses.grpc}, {"http", &addresses.http}}) {
    CLI::Option* option = command.get_option_no_throw(absl::StrCat("--", key));
    if (option == nullptr || option->count() > 0) continue;
    int number = 0;
    if (!absl::SimpleAtoi(name, &number) || number < 1 || number > kMostInstances) {
      throw CLI::ValidationError(absl::StrCat("the instance ", name, " needs a value for ", key,
                                              ", or a number from 1 to ", kMostInstances,
                                              " as its name"));
    }
    const size_t port = address->rfind(':') + 1;
    *address = absl::StrCat(address->substr(0, port), std::stoi(address->substr(port)) + number);
    option->add_result(*address);
  }
}

void CheckModelNames(const ModelOptions& first, const ServeOptions& options) {
  for (const auto& [option, files] :
       {std::pair{"--add-mmproj", options.added_mmprojs}, {"--add-mtp", options.added_mtps}}) {
    for (const NamedFile& file : files) {
      if (std::ranges::count(options.added_models, file.name, &NamedFile::name) == 0) {
        throw CLI::ValidationError(option, "no --add-model has the name " + file.name);
      }
      if (std::ranges::count(files, file.name, &NamedFile::name) > 1) {
        throw CLI::ValidationError(option, "it is given twice for " + file.name);
      }
    }
  }
  std::vector<std::string> names = ServedNames(first, options);
  std::ranges::sort(names);
  const auto repeated = std::ranges::adjacent_find(names);
  if (repeated == names.end()) return;
  throw CLI::ValidationError("--add-model", "two models have the name " + *repeated);
}

void LogSettings(CLI::App& command) {
  std::vector<std::string> given, defaults;
  for (const auto& [key, option] : OptionsByKey(command)) {
    const std::string& help = option->get_description();
    if (option->count() > 0) {
      given.push_back(absl::StrCat(key, " = ", absl::StrJoin(option->results(), ",")));
    } else if (help.ends_with(']')) {
      const size_t start = help.rfind('[') + 1;
      defaults.push_back(absl::StrCat(key, " = ", help.substr(start, help.size() - start - 1)));
    } else {
      defaults.push_back(key + (option->get_expected_max() == 0 ? " = false" : " = none"));
    }
  }
  Log("settings: " + absl::StrJoin(given, " | "));
  Log("by default: " + absl::StrJoin(defaults, " | "));
}

// When its last object goes, gRPC waits for all its threads, and so for ever if one of them could
// not start while memory was short. This channel never connects, and never goes.
void KeepGrpcFromShuttingDown() {
  [[maybe_unused]] static const auto* const channel =
      new auto(grpc::CreateChannel("unix:unused", grpc::InsecureChannelCredentials()));
}

// Every failure reaches the user as a status, so gRPC's own account would only repeat it.
void QuietenGrpc() {
  if (std::getenv("GRPC_VERBOSITY") == nullptr) gpr_set_log_function([](gpr_log_func_args*) {});
}

int Main(int argc, char** argv) {
  ShareOneHeap();
  BlockStopSignals();
  QuietenGrpc();
  KeepGrpcFromShuttingDown();

  ModelOptions model;
  MachineOptions machine;
  DoctorOptions tests;
  Addresses addresses;
  ServeOptions server;
  JoinOptions joining;
  ClientOptions client;
  BenchOptions cases;
  ReplyOptions answer(/*temperature=*/0);
  ReplyOptions conversation(/*temperature=*/0.7F);
  std::optional<std::string> config;
  std::vector<std::string> images;
  bool json = false;
  absl::Status outcome;

  CLI::App app("Yoke serves mixture-of-experts language models.", "yoke");
  app.get_formatter()->column_width(28);
  app.set_version_flag("--version", absl::StrCat("yoke ", Version()), "Print the version and exit");
  app.require_subcommand(0, 1);

  CLI::App& serve = *app.add_subcommand("serve", "Serve a model over gRPC and HTTP");
  const auto finish = [&](CLI::App& command, const std::function<absl::Status()>& action) {
    command
        .add_option("--config", config,
                    "Lines like `context = 8192`, for the options that are not given here")
        ->type_name("FILE");
    command.callback([&, action] {
      if (config) ApplyConfigFile(*config, command, serve);
      if (model.instance) ApplyInstance(*model.instance, command, addresses);
      const CLI::Option* positional = command.get_option_no_throw("MODEL");
      if (positional != nullptr && positional->count() == 0) {
        throw CLI::RequiredError(config ? "MODEL, or a line `model = ...` in " + *config + ","
                                        : "MODEL");
      }
      outcome = action();
    });
  };

  AddModelOptions(serve, model);
  AddAnsweringOptions(serve, model);
  AddServeOptions(serve, model, addresses, server);
  finish(serve, [&] {
    CheckModelNames(model, server);
    LogSettings(serve);
    return ServeCommand(model, addresses, server);
  });

  CLI::App& join = *app.add_subcommand("join", "Lend this machine to a server with --hosts");
  AddJoinOptions(join, joining);
  finish(join, [&] {
    if (joining.address.empty()) throw CLI::RequiredError("ADDR");
    return JoinCommand(joining);
  });

  CLI::App& run = *app.add_subcommand("run", "Answer one prompt and exit");
  run.add_option("--image", images, "A PNG or JPEG image, which comes before it. May be repeated")
      ->type_name("FILE")
      ->allow_extra_args(false);
  AddModelOptions(run, model);
  AddAnsweringOptions(run, model);
  AddReplyOptions(run, answer);
  std::string text;
  run.add_option("TEXT", text, "The user's message. Piped input follows it")
      ->excludes(run.add_option("--prompt", answer.prompt, "The message, with no input read"));
  finish(run, [&] {
    if (!answer.prompt) {
      ASSIGN_OR_RETURN(answer.prompt, WithPipedInput(text));
    }
    return RunCommand(model, MakeRequest(answer), images);
  });

  CLI::App& plan = *app.add_subcommand("plan", "Print where a model would run, and exit");
  AddModelOptions(plan, model);
  AddMachineOptions(plan, machine);
  CLI::Option* as_json = plan.add_flag("--json", json, "Print the plan as Protobuf JSON");
  bool lists_programs = false;
  plan.add_flag("--program", lists_programs, "Also list each rank's ops, with bytes and times")
      ->excludes(as_json);
  finish(plan, [&] { return PlanCommand(model, machine, json, lists_programs); });

  CLI::App& bench = *app.add_subcommand("bench", "Measure a model's speed, and print a report");
  AddModelOptions(bench, model);
  AddBenchOptions(bench, cases);
  finish(bench, [&] { return BenchCommand(model, cases); });

  CLI::App& doctor = *app.add_subcommand("doctor", "Test the GPUs, links, NUMA nodes and limits");
  doctor.add_option("--devices", tests.devices, "What to run test ranks on [every GPU]")
      ->type_name("cpu|LIST");
  doctor.add_option("--dump", tests.dump, "Save the report, for `yoke plan --topology`")
      ->type_name("FILE");
  doctor.add_flag("--json", json, "Print the report as Protobuf JSON");
  doctor.callback([&] { outcome = DoctorCommand(tests, json); });

  CLI::App& chat = *app.add_subcommand("chat", "Talk to a running server, a line at a time");
  AddClientOptions(chat, addresses, model.instance, client);
  AddReplyOptions(chat, conversation);
  chat.add_option("--alias", server.alias, "Which of the server's models answers [the first]")
      ->type_name("NAME");
  finish(chat, [&] {
    v1::GenerateRequest request = MakeRequest(conversation);
    request.set_model(ToValidUtf8(server.alias.value_or("")));
    return ChatCommand(addresses.grpc, request, client);
  });

  CLI::App& status = *app.add_subcommand("status", "Print the state of a running server");
  AddClientOptions(status, addresses, model.instance, client);
  status.add_flag("--json", json, "Print the status as Protobuf JSON");
  finish(status, [&] { return StatusCommand(addresses.grpc, json, client); });

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    std::optional<std::string> advice;
    for (int i = 1; i < argc && !advice; ++i) advice = AdviceOnForeignFlag(argv[i]);
    Log(absl::StrCat("error: ", advice.value_or(error.what()), " (see --help)"));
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
  } catch (const std::system_error& error) {
    const bool is_thread = error.code() == std::errc::resource_unavailable_try_again;
    yoke::Log(
        absl::StrCat("error: ", is_thread ? "cannot start a thread (ulimit -u, TasksMax=): " : "",
                     error.what()));
    return EXIT_FAILURE;
  } catch (const std::exception& error) {
    yoke::Log(absl::StrCat("error: ", error.what()));
    return EXIT_FAILURE;
  }
}
