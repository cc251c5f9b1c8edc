// hub_probe MODEL [BYTES] resolves MODEL, and cancels once BYTES have arrived. It prints a line for
// each event, and last of all the path or the error.
#include <iostream>

#include "coordinator/hub/hub.h"

int main(int argc, char** argv) {
  YOKE_CHECK(argc > 1);
  const int64_t cancel_bytes = argc > 2 ? std::stoll(argv[2]) : INT64_MAX;
  int64_t done_bytes = 0;
  yoke::HubOptions options = yoke::HubOptions::FromEnvironment();
  options.on_progress = [&](const yoke::DownloadProgress& progress) {
    done_bytes = progress.done_bytes;
    std::cout << "progress " << done_bytes << " " << progress.total_bytes << "\n";
  };
  options.on_notice = [](const std::string& notice) { std::cout << notice << "\n" << std::flush; };
  options.cancelled = [&] { return done_bytes >= cancel_bytes; };
  const absl::StatusOr<std::string> path = yoke::ResolveModel(argv[1], options);
  std::cout << path.value_or(path.status().ToString()) << "\n";
  return path.ok() ? 0 : 1;
}
