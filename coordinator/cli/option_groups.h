// The options that the subcommands are made of. Each option's help ends with its default in
// brackets, if it has one.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "coordinator/cli/commands.h"

namespace CLI {
class App;
}  // namespace CLI

namespace yoke {

// The options of `run` and `chat`.
struct ReplyOptions {
  explicit ReplyOptions(float temperature) { sampling.set_temperature(temperature); }

  std::optional<std::string> system;
  std::optional<std::string> prompt;
  v1::Sampling sampling;
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;
};

void AddModelOptions(CLI::App& command, ModelOptions& options);
// For the commands that answer prompts.
void AddAnsweringOptions(CLI::App& command, ModelOptions& options);
void AddMachineOptions(CLI::App& command, MachineOptions& options);
void AddServeOptions(CLI::App& command, ModelOptions& model, Addresses& addresses,
                     ServeOptions& options);
void AddJoinOptions(CLI::App& command, JoinOptions& options);
void AddClientOptions(CLI::App& command, Addresses& addresses, std::optional<std::string>& instance,
                      ClientOptions& options);
void AddReplyOptions(CLI::App& command, ReplyOptions& options);
void AddBenchOptions(CLI::App& command, BenchOptions& options);

}  // namespace yoke
