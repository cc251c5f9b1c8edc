#include "coordinator/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <thread>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"

namespace yoke::hub {
namespace {

using Clock = std::chrono::steady_clock;

constexpr long kConnectSeconds = 10;
constexpr long kStallSeconds = 60;
constexpr long kMaxRedirects = 10;
// The hub counts requests over five minutes.
constexpr std::chrono::seconds kMostWait(330);
constexpr std::chrono::seconds kUsualWait(10);
constexpr int kMostWaits = 5;
constexpr int kAttempts = 3;  // In a row that bring nothing new.

absl::Status StatusFromHttp(long code) {
  const std::string message = absl::StrFormat("the server answered with HTTP status %d", code);
  if (code == 404) return absl::NotFoundError(message);
  if (code == 401 || code == 403) return absl::PermissionDeniedError(message);
  if (code == 429) return absl::ResourceExhaustedError(message);
  return absl::UnavailableError(message);
}

class Transfer {
 public:
  explicit Transfer(const HttpRequest& request) : request_(request) {}

  absl::StatusOr<std::string> Run() {
    Configure();
    const CURLcode result = curl_easy_perform(curl_.get());
    RETURN_IF_ERROR(failure_);
    if (has_surplus_) return "";
    if (result != CURLE_OK) {
      return absl::UnavailableError(error_[0] != '\0' ? error_ : curl_easy_strerror(result));
    }
    if (!succeeded()) return StatusFromHttp(code());
    return NextPage();
  }

  // How long the server asks to wait, if the transfer has met its rate limit.
  std::optional<std::chrono::seconds> AskedWait() const {
    if (code() != 429) return std::nullopt;
    curl_off_t seconds = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RETRY_AFTER, &seconds);
    // As in `RateLimit: "api";r=0;t=55`.
    for (absl::string_view part : absl::StrSplit(Header("RateLimit"), absl::ByAnyChar(";, "))) {
      int reset = 0;
      if (absl::ConsumePrefix(&part, "t=") && absl::SimpleAtoi(part, &reset)) {
        seconds = std::max<curl_off_t>(seconds, reset);
      }
    }
    return seconds > 0 ? std::chrono::seconds(seconds) : kUsualWait;
  }

 private:
  std::string Header(const char* name) const {
    curl_header* header = nullptr;
    const CURLHcode result = curl_easy_header(curl_.get(), name, 0, CURLH_HEADER, -1, &header);
    return result == CURLHE_OK ? header->value : "";
  }

  template <typename T>
  void Set(CURLoption option, T value) {
    curl_easy_setopt(curl_.get(), option, value);
  }

  void Configure() {
    Set(CURLOPT_URL, request_.url.c_str());
    Set(CURLOPT_USERAGENT, "yoke");
    Set(CURLOPT_PROTOCOLS_STR, "http,https");
    Set(CURLOPT_REDIR_PROTOCOLS_STR, request_.url.starts_with("https:") ? "https" : "http,https");
    Set(CURLOPT_FOLLOWLOCATION, 1L);
    Set(CURLOPT_MAXREDIRS, kMaxRedirects);
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
    Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    Set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
    Set(CURLOPT_BUFFERSIZE, 1L << 19);
    Set(CURLOPT_ERRORBUFFER, error_);
    Set(CURLOPT_WRITEFUNCTION, OnData);
    Set(CURLOPT_WRITEDATA, this);
    Set(CURLOPT_XFERINFOFUNCTION, OnTick);
    Set(CURLOPT_XFERINFODATA, this);
    Set(CURLOPT_NOPROGRESS, 0L);
    if (const char* bundle = std::getenv("SSL_CERT_FILE")) Set(CURLOPT_CAINFO, bundle);
    if (request_.offset_bytes) {
      const std::string last = request_.end_bytes ? std::to_string(*request_.end_bytes - 1) : "";
      Set(CURLOPT_RANGE, absl::StrFormat("%d-%s", *request_.offset_bytes, last).c_str());
    }
    if (!request_.token.empty()) {
      Set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
      Set(CURLOPT_XOAUTH2_BEARER, request_.token.c_str());
    }
  }

  long code() const {
    long code = 0;
    curl_easy_getinfo(curl_.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  bool succeeded() const { return code() == 200 || code() == 206; }

  absl::Status Receive(std::string_view data) {
    if (!succeeded()) return StatusFromHttp(code());
    if (code() == 200) {  // The whole file, whatever range was asked for.
      const int64_t known =
          std::min(request_.offset_bytes.value_or(0) - skipped_bytes_, std::ssize(data));
      skipped_bytes_ += known;
      data.remove_prefix(known);
    }
    if (request_.end_bytes) {
      const int64_t wanted =
          *request_.end_bytes - request_.offset_bytes.value_or(0) - passed_bytes_;
      has_surplus_ = std::ssize(data) > wanted;
      data = data.substr(0, wanted);
    }
    passed_bytes_ += std::ssize(data);
    return request_.on_data(data);
  }

  // From a header such as `Link: <address>; rel="next"`.
  std::string NextPage() const {
    const std::string links = Header("Link");
    const size_t end = links.find(">; rel=\"next\"");
    if (end == std::string_view::npos) return "";
    const size_t start = links.rfind('<', end) + 1;
    return links.substr(start, end - start);
  }

  static size_t OnData(char* data, size_t /*size*/, size_t count, void* context) {
    auto& self = *static_cast<Transfer*>(context);
    self.failure_ = self.Receive({data, count});
    return self.failure_.ok() && !self.has_surplus_ ? count : 0;
  }

  static int OnTick(void* context, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    auto& self = *static_cast<Transfer*>(context);
    self.failure_.Update(CheckCancelled(self.request_.cancelled));
    return self.failure_.ok() ? 0 : 1;
  }

  const HttpRequest& request_;
  char error_[CURL_ERROR_SIZE] = {};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_{curl_easy_init(), curl_easy_cleanup};
  int64_t skipped_bytes_ = 0;
  int64_t passed_bytes_ = 0;
  bool has_surplus_ = false;  // The server sends more than the range, and is cut off.
  absl::Status failure_;
};

}  // namespace

absl::Status CheckCancelled(const std::function<bool()>& cancelled) {
  if (cancelled && cancelled()) return absl::CancelledError("the download was cancelled");
  return absl::OkStatus();
}

absl::StatusOr<std::string> HttpGet(const HttpRequest& request) {
  for (int waits = 0;; ++waits) {
    Transfer transfer(request);
    absl::StatusOr<std::string> result = transfer.Run();
    const std::optional<std::chrono::seconds> wait = transfer.AskedWait();
    if (!wait) return result;
    if (!request.waits_for_rate_limit || *wait > kMostWait || waits == kMostWaits) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the hub has rate-limited this client (HTTP status 429) for %d s%s", wait->count(),
          request.token.empty() ? "; HF_TOKEN raises the limit" : ""));
    }
    if (request.on_notice) {
      request.on_notice(absl::StrFormat("the hub has rate-limited this client, so Yoke waits %d s",
                                        wait->count()));
    }
    for (const auto end = Clock::now() + *wait; Clock::now() < end;) {
      RETURN_IF_ERROR(CheckCancelled(request.cancelled));
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  }
}

absl::Status HttpGetUntil(HttpRequest request, int64_t until_bytes) {
  int64_t next = request.offset_bytes.value_or(0);
  request.on_data = [&next, on_data = std::move(request.on_data)](std::string_view data) {
    next += std::ssize(data);
    return on_data(data);
  };
  for (int failures = 0; next < until_bytes;) {
    std::this_thread::sleep_for(failures * std::chrono::milliseconds(400));
    RETURN_IF_ERROR(CheckCancelled(request.cancelled));
    request.offset_bytes = next;
    absl::Status status = HttpGet(request).status();
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    failures = next > request.offset_bytes ? 0 : failures + 1;
    if (failures < kAttempts) continue;
    return status.ok() ? absl::UnavailableError("the server sent no more") : status;
  }
  return absl::OkStatus();
}

std::string EscapeUrlPath(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    if (absl::ascii_isalnum(c) || std::string_view("/-_.").find(c) != std::string_view::npos) {
      escaped += c;
    } else {
      absl::StrAppendFormat(&escaped, "%%%02X", static_cast<uint8_t>(c));
    }
  }
  return escaped;
}

}  // namespace yoke::hub
