#include "coordinator/hub/download.h"

#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <memory>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_format.h"
#include "coordinator/hub/http.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

absl::Status LastWriteError(const fs::path& path) {
  return CannotWrite(path, {errno, std::generic_category()});
}

absl::StatusOr<File> OpenToAppend(const fs::path& path) {
  File file(std::fopen(path.c_str(), "a+e"));
  if (file == nullptr) return LastWriteError(path);
  return file;
}

fs::path PartialPath(const RemoteFile& file, const Cache& cache) {
  return cache.blob(file.digest + ".incomplete");
}

// The lock lasts until the file is closed. On a file system without locks, the digest still guards
// the result.
absl::StatusOr<File> Lock(const fs::path& path, const HubOptions& options) {
  ASSIGN_OR_RETURN(File file, OpenToAppend(path));
  for (bool told = false; flock(fileno(file.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
       told = true) {
    if (!told && options.on_notice) options.on_notice("waiting for another download of this file");
    RETURN_IF_ERROR(CheckCancelled(options.cancelled));
    std::this_thread::sleep_for(100ms);
  }
  return file;
}

// The bytes of a blob so far, and their running digest.
class PartialBlob {
 public:
  PartialBlob(RemoteFile remote, fs::path path, File file)
      : remote_(std::move(remote)), path_(std::move(path)), file_(std::move(file)) {
    const bool git = remote_.digest.size() == 40;
    EVP_DigestInit(hash_.get(), git ? EVP_sha1() : EVP_sha256());
    const std::string header = absl::StrFormat("blob %d", remote_.size_bytes);
    if (git) EVP_DigestUpdate(hash_.get(), header.c_str(), header.size() + 1);
  }

  int64_t size_bytes() const { return size_bytes_; }

  // Takes in some more of what an earlier run left, and returns false at its end.
  bool ReadOn() {
    char buffer[1 << 16];
    const size_t count = std::fread(buffer, 1, sizeof(buffer), file_.get());
    Count({buffer, count});
    return count > 0;
  }

  absl::Status Append(std::string_view data) {
    if (size_bytes_ + std::ssize(data) > remote_.size_bytes) return Discard();
    if (std::fwrite(data.data(), 1, data.size(), file_.get()) != data.size()) {
      return LastWriteError(path_);
    }
    Count(data);
    return absl::OkStatus();
  }

  absl::Status MoveTo(const fs::path& blob) {
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned size = 0;
    EVP_DigestFinal(hash_.get(), digest, &size);
    if (absl::BytesToHexString({reinterpret_cast<char*>(digest), size}) != remote_.digest) {
      return Discard();
    }
    const bool stored = std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0 &&
                        std::rename(path_.c_str(), blob.c_str()) == 0;
    return stored ? absl::OkStatus() : LastWriteError(blob);
  }

 private:
  void Count(std::string_view data) {
    EVP_DigestUpdate(hash_.get(), data.data(), data.size());
    size_bytes_ += std::ssize(data);
  }

  absl::Status Discard() {
    std::remove(path_.c_str());
    return absl::DataLossError(
        "the download does not match its checksum, and was deleted; try again");
  }

  RemoteFile remote_;
  fs::path path_;
  File file_;
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> hash_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
  int64_t size_bytes_ = 0;
};

}  // namespace

bool HasBlob(const RemoteFile& file, const Cache& cache) {
  std::error_code ignored;
  return std::cmp_equal(file_size(cache.blob(file.digest), ignored), file.size_bytes);
}

int64_t BytesPresent(const RemoteFile& file, const Cache& cache) {
  if (HasBlob(file, cache)) return file.size_bytes;
  std::error_code error;
  const auto bytes = static_cast<int64_t>(file_size(PartialPath(file, cache), error));
  return error ? 0 : bytes;
}

absl::Status DownloadBlob(const std::string& url, const RemoteFile& file, const Cache& cache,
                          const HubOptions& options, const std::function<void(int64_t)>& on_bytes) {
  ASSIGN_OR_RETURN(const File lock, Lock(cache.lock(file.digest), options));
  if (HasBlob(file, cache)) return absl::OkStatus();
  ASSIGN_OR_RETURN(File stream, OpenToAppend(PartialPath(file, cache)));
  PartialBlob blob(file, PartialPath(file, cache), std::move(stream));
  while (blob.ReadOn()) {
    RETURN_IF_ERROR(CheckCancelled(options.cancelled));
    on_bytes(std::min(blob.size_bytes(), file.size_bytes));
  }

  HttpRequest request{.url = url,
                      .token = options.token,
                      .offset_bytes = blob.size_bytes(),
                      .cancelled = options.cancelled,
                      .on_notice = options.on_notice};
  request.on_data = [&](std::string_view data) {
    RETURN_IF_ERROR(blob.Append(data));
    on_bytes(blob.size_bytes());
    return absl::OkStatus();
  };
  const absl::Status status = HttpGetUntil(request, file.size_bytes);
  if (absl::IsUnavailable(status)) {
    return absl::UnavailableError(
        absl::StrFormat("the download stopped at %d of %d bytes, and will resume from there: %s",
                        blob.size_bytes(), file.size_bytes, status.message()));
  }
  RETURN_IF_ERROR(status);
  return blob.MoveTo(cache.blob(file.digest));
}

}  // namespace yoke::hub
