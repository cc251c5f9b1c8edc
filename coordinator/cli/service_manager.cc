#include "coordinator/cli/service_manager.h"

#include <systemd/sd-daemon.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "coordinator/cli/console.h"
#include "coordinator/supervisor/rank_status.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr std::chrono::seconds kProgressInterval(1);
constexpr std::chrono::seconds kFeedingInterval(1);
// Added to Yoke's own deadlines, so that it ends by itself and names the cause.
constexpr std::chrono::minutes kMargin(1);

std::chrono::milliseconds LongestStall() { return WorkerOptions().stall_limit + kMargin; }

void Notify(const std::string& assignment) { sd_notify(0, assignment.c_str()); }

void ExtendTimeout(std::chrono::microseconds time) {
  Notify(absl::StrCat("EXTEND_TIMEOUT_USEC=", time.count()));
}

}  // namespace

std::optional<std::string> FindCredential(const std::string& name) {
  const char* folder = std::getenv("CREDENTIALS_DIRECTORY");
  if (folder == nullptr) return std::nullopt;
  std::string path = std::filesystem::path(folder) / name;
  std::error_code error;
  if (!std::filesystem::exists(path, error) && !error) return std::nullopt;
  return path;
}

bool ServiceManager::ShowIfMoved(const v1::Progress& progress) {
  const Clock::time_point now = Clock::now();
  // A wait for another host has no time limit, and so is never a stall.
  const bool is_alive = progress.done_bytes() != progress_.done_bytes() ||
                        progress.activity().starts_with("waiting for");
  const bool has_moved = is_alive && now >= next_progress_;
  if (progress.activity() == progress_.activity() && !has_moved) return false;
  progress_ = progress;
  next_progress_ = now + kProgressInterval;
  SetStatus(DescribeProgress(progress));
  return true;
}

void ServiceManager::NoteLoading(const v1::Progress& progress) {
  if (ShowIfMoved(progress)) ExtendTimeout(LongestStall());
}

void ServiceManager::NoteReady(const std::string& status) {
  SetStatus(status);
  Notify("READY=1");
}

void ServiceManager::NoteStopping(std::chrono::milliseconds drain_time) {
  Notify("STOPPING=1");
  ExtendTimeout(drain_time + kMargin);
}

void ServiceManager::SetStatus(const std::string& status) {
  if (std::exchange(status_, status) == status) return;
  // A line break in a file's name would begin another assignment.
  std::string line = ToValidUtf8(status);
  std::ranges::replace_if(line, absl::ascii_iscntrl, ' ');
  Notify("STATUS=" + line);
}

void ServiceManager::NotePulses(int64_t pulses) {
  swap_deadline_.reset();
  if (std::exchange(pulses_, pulses) != pulses) Notify("WATCHDOG=1");
}

void ServiceManager::NoteUnloaded() {
  swap_deadline_.reset();
  FeedWatchdog();
}

void ServiceManager::NoteSwapping(const v1::Progress& progress) {
  if (ShowIfMoved(progress) || !swap_deadline_) swap_deadline_ = Clock::now() + LongestStall();
  if (Clock::now() < *swap_deadline_) FeedWatchdog();
}

void ServiceManager::FeedWatchdog() {
  if (Clock::now() < next_feeding_) return;
  next_feeding_ = Clock::now() + kFeedingInterval;
  Notify("WATCHDOG=1");
}

}  // namespace yoke
