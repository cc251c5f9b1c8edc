#include "coordinator/text/splitter.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <cstdint>
#include <span>

#include "absl/strings/str_replace.h"
#include "common/files/errors.h"
#include "common/files/metadata.h"

namespace yoke {
namespace {

using Patterns = std::span<const std::shared_ptr<pcre2_code>>;

constexpr size_t kMaxPatterns = 32;

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string ErrorText(int code) {
  PCRE2_UCHAR text[256] = {};
  pcre2_get_error_message(code, text, sizeof(text));
  return reinterpret_cast<const char*>(text);
}

class Matcher {
 public:
  explicit Matcher(size_t text_bytes) {
    // A sound pattern may step back over the whole text a few times; a runaway one must stop.
    const size_t steps = std::min<size_t>(1'000'000 + 16 * text_bytes, UINT32_MAX);
    pcre2_set_match_limit(context_.get(), static_cast<uint32_t>(steps));
  }

  // Cuts `text` by the first pattern, and each of its pieces by the others.
  absl::Status Cut(std::string_view text, Patterns patterns, const Splitter::Sink& take) {
    if (text.empty()) return absl::OkStatus();
    if (patterns.empty()) {
      take(text);
      return absl::OkStatus();
    }
    for (size_t done = 0; done < text.size();) {
      const int result =
          pcre2_match(patterns[0].get(), Units(text), text.size(), done,
                      PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, data_.get(), context_.get());
      if (result == PCRE2_ERROR_NOMATCH) return Cut(text.substr(done), patterns.subspan(1), take);
      if (result < 0) return Invalid("the tokenizer cannot split this text: %s", ErrorText(result));
      const size_t start = pcre2_get_ovector_pointer(data_.get())[0];
      const size_t end = pcre2_get_ovector_pointer(data_.get())[1];
      RETURN_IF_ERROR(Cut(text.substr(done, start - done), patterns.subspan(1), take));
      RETURN_IF_ERROR(Cut(text.substr(start, end - start), patterns.subspan(1), take));
      done = end;
    }
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> data_{
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
  std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> context_{
      pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

}  // namespace

absl::StatusOr<Splitter> Splitter::Create(const std::vector<std::string>& patterns) {
  if (patterns.size() > kMaxPatterns) {
    return Invalid("the tokenizer has %d splitting patterns, and the most allowed is %d",
                   patterns.size(), kMaxPatterns);
  }
  Splitter splitter;
  for (const std::string& pattern : patterns) {
    // PCRE2's \s includes U+180E, which the engines that models are trained with leave out.
    const std::string exact = absl::StrReplaceAll(
        pattern,
        {{R"(\\)", R"(\\)"}, {R"(\s)", R"(\p{White_Space})"}, {R"(\S)", R"(\P{White_Space})"}});
    int error = 0;
    PCRE2_SIZE offset = 0;
    pcre2_code* code =
        pcre2_compile(Units(exact), exact.size(), PCRE2_UTF | PCRE2_UCP | PCRE2_NEVER_BACKSLASH_C,
                      &error, &offset, nullptr);
    if (code == nullptr) {
      return Invalid("the splitting pattern %s is invalid: %s", Quoted(pattern), ErrorText(error));
    }
    pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // Where this is refused, matching is just slower.
    splitter.patterns_.emplace_back(code, pcre2_code_free);
  }
  return splitter;
}

absl::Status Splitter::Split(std::string_view text, const Sink& take) const {
  return Matcher(text.size()).Cut(text, patterns_, take);
}

}  // namespace yoke
