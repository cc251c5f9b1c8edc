// The subcommands of `yoke`. Results go to stdout and all else to stderr. A command returns
// Cancelled if SIGINT or SIGTERM stopped it; the caller must have blocked those (stop_signals.h).
#pragma once

#include <chrono>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/plan/options.h"
#include "proto/inference.pb.h"

namespace yoke {

inline std::chrono::milliseconds FromSeconds(double seconds) {
  return std::chrono::round<std::chrono::milliseconds>(std::chrono::duration<double>(seconds));
}

struct RecoveryOptions {
  int max_restarts = 5;
  double worker_timeout_seconds = 15;
  std::optional<double> step_timeout_seconds;  // By default it follows from the plan.
};

class ClusterServer;

struct ModelOptions {
  std::string model;                     // A path or a hub name.
  std::string mmproj = "auto";           // Or "off", a path or a hub name.
  std::string mtp = "auto";              // Likewise.
  std::vector<std::string> named_files;  // What any of the server's models gives for those two.
  PlanOptions plan;
  std::optional<std::string> chat_template;  // A file to use in place of the model's.
  bool logs_requests = true;                 // Where there are expert tiers.
  RecoveryOptions recovery;
  std::optional<int> max_queue = 256;
  std::optional<std::string> conversation_dir;
  int conversation_disk_mib = 32768;
  std::optional<std::string> instance;     // Set for one of several servers on a machine.
  std::shared_ptr<ClusterServer> cluster;  // Set by `serve` for several hosts.
};

// Another machine to plan for.
struct MachineOptions {
  std::optional<std::string> topology;  // A file.
  std::vector<int> gpu_mib;
};

struct DoctorOptions {
  std::string devices;
  std::optional<std::string> dump;  // A file.
};

struct Addresses {
  std::string grpc = "127.0.0.1:50051";
  std::string http = "127.0.0.1:8080";
};

// An option's NAME=FILE.
struct NamedFile {
  std::string name;  // Of an added model.
  std::string file;  // A path or a hub name, or for a companion "auto" or "off".
};

struct ClusterOptions {
  std::optional<int> hosts;
  std::optional<std::string> address;
  std::optional<std::string> key_file;
};

struct JoinOptions {
  std::string address;
  std::optional<std::string> key_file;
  std::optional<std::string> model;  // By default as the coordinator names it.
  std::string devices;
};

struct ServeOptions {
  std::optional<std::string> api_key_file;
  bool no_auth = false;
  std::vector<std::string> cors_origins;
  std::optional<std::string> alias;
  std::vector<NamedFile> added_models, added_mmprojs, added_mtps;
  std::optional<double> idle_unload_seconds;
  v1::Sampling sampling;                         // For the requests that do not say.
  std::string chat_template_kwargs;              // Likewise.
  std::optional<std::string> tls_cert, tls_key;  // Files.
  int max_connections = 512;
  double header_timeout_seconds = 10;
  double client_timeout_seconds = 60;
  double drain_timeout_seconds = 10;
  ClusterOptions cluster;
};

// Files that a client needs to be let in.
struct ClientOptions {
  std::optional<std::string> api_key_file;
  std::optional<std::string> tls_ca;
};

struct BenchOptions {
  std::vector<int> prefill = {2048, 8192};
  std::vector<int> depth;
  std::vector<int> streams = {16};
  int tokens = 256;
  int runs = 3;
  bool splits = false;
};

// The names of the first model and of the added ones, in that order.
std::vector<std::string> ServedNames(const ModelOptions& first, const ServeOptions& serve);

// After SIGTERM it first lets open requests end.
absl::Status ServeCommand(ModelOptions options, const Addresses& addresses,
                          const ServeOptions& serve = {});

// Offers this host to a coordinator, again and again, until it is stopped or refused.
absl::Status JoinCommand(const JoinOptions& options);

// Answers the last message of `request`, which gets the images in `image_files` before its text.
absl::Status RunCommand(ModelOptions options, v1::GenerateRequest request,
                        const std::vector<std::string>& image_files = {});

absl::Status PlanCommand(const ModelOptions& options, const MachineOptions& machine, bool json,
                         bool lists_programs);

absl::Status BenchCommand(ModelOptions model_options, const BenchOptions& options);

// Fails if a check does.
absl::Status DoctorCommand(const DoctorOptions& options, bool json);

// `request` has the settings of every turn, and any messages that open the conversation.
absl::Status ChatCommand(const std::string& address, const v1::GenerateRequest& request,
                         const ClientOptions& options = {});

absl::Status StatusCommand(const std::string& address, bool json,
                           const ClientOptions& options = {});

}  // namespace yoke
