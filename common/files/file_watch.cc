#include "common/files/file_watch.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/inotify.h>

#include <cerrno>
#include <tuple>

#include "common/files/errors.h"

namespace yoke {
namespace {

// The kernel sets a file's times a moment before it queues the event.
constexpr int kEventDelayMs = 250;

struct stat FactsOf(const FileDescriptor& file) {
  struct stat facts{};
  fstat(file.get(), &facts);
  return facts;
}

auto Stamp(const struct stat& facts) {
  return std::tuple(facts.st_size, facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec);
}

bool AwaitEvent(const FileDescriptor& events) {
  pollfd waiter = {.fd = events.get(), .events = POLLIN};
  return TEMP_FAILURE_RETRY(poll(&waiter, 1, kEventDelayMs)) > 0;
}

absl::Status Changed(const WatchedFile& file, const char* how) {
  return InFile(file.path, absl::DataLossError(absl::StrFormat("the file has been %s", how)));
}

}  // namespace

// Where inotify is refused no event comes, so every new modification time counts as a write.
FileWatch::FileWatch(const std::vector<WatchedFile>& files)
    : events_(inotify_init1(IN_NONBLOCK | IN_CLOEXEC)) {
  for (const WatchedFile& given : files) {
    File& file =
        files_.emplace_back(given, FileDescriptor(open(given.path.c_str(), O_PATH | O_CLOEXEC)));
    file.watch = inotify_add_watch(events_.get(), given.path.c_str(), IN_MODIFY | IN_ATTRIB);
    file.facts = FactsOf(file.descriptor);
  }
}

void FileWatch::ReadEvents() {
  inotify_event event{};  // The events of a file, unlike a folder's, have no name after them.
  while (read(events_.get(), &event, sizeof(event)) == sizeof(event)) {
    for (File& file : files_) {
      if (event.wd != file.watch && (event.mask & IN_Q_OVERFLOW) == 0) continue;
      if ((event.mask & (IN_MODIFY | IN_Q_OVERFLOW)) != 0) file.is_written = true;
      if ((event.mask & IN_ATTRIB) != 0) file.facts.st_mtim = FactsOf(file.descriptor).st_mtim;
    }
  }
}

// A write sets the time before it changes any byte, but its event comes only at its end.
bool FileWatch::IsWritten(File& file) {
  while (!file.is_written && Stamp(FactsOf(file.descriptor)) != Stamp(file.facts)) {
    if (!AwaitEvent(events_)) file.is_written = true;
    ReadEvents();
  }
  return file.is_written;
}

absl::Status FileWatch::CheckOpenFiles() {
  ReadEvents();
  for (File& file : files_) {
    if (file.given.is_read_later && IsWritten(file)) return Changed(file.given, "overwritten");
  }
  return absl::OkStatus();
}

absl::Status FileWatch::CheckPaths() {
  ReadEvents();
  for (File& file : files_) {
    struct stat now{};  // It stays zero for a missing file, as `facts` does.
    stat(file.given.path.c_str(), &now);
    if (now.st_dev != file.facts.st_dev || now.st_ino != file.facts.st_ino) {
      return Changed(file.given, "replaced or removed");
    }
    if (IsWritten(file)) return Changed(file.given, "overwritten");
  }
  return absl::OkStatus();
}

}  // namespace yoke
