#include "coordinator/grammar/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <map>

#include "absl/strings/str_replace.h"

namespace yoke {
namespace {

constexpr uint32_t kMaxMatchSteps = 5'000'000;
constexpr uint32_t kMaxMatchHeapKib = 16 << 10;

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

PCRE2_SPTR Units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

// ECMAScript takes the hyphen of [\w-.] literally, and has long names for categories.
std::string InPcre2Syntax(std::string_view source) {
  return absl::StrReplaceAll(std::string(source), {{"\\w-", "\\w\\-"},
                                                   {"\\d-", "\\d\\-"},
                                                   {"\\s-", "\\s\\-"},
                                                   {"\\p{Letter}", "\\p{L}"},
                                                   {"\\p{Uppercase_Letter}", "\\p{Lu}"},
                                                   {"\\p{Lowercase_Letter}", "\\p{Ll}"},
                                                   {"\\p{Mark}", "\\p{M}"},
                                                   {"\\p{Number}", "\\p{N}"},
                                                   {"\\p{Decimal_Number}", "\\p{Nd}"},
                                                   {"\\p{Punctuation}", "\\p{P}"},
                                                   {"\\p{Symbol}", "\\p{S}"}});
}

std::map<std::string, std::string> FormatSources() {
  const std::string leap_year =
      R"((\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00))";
  const std::string date = R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
                           R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
                           R"((0[13578]|1[02])-31)|)" +
                           leap_year + "-02-29)";
  const std::string minute = R"(([01]\d|2[0-3]):[0-5]\d)";
  // RFC 3339 requires the offset, but pydantic gives the same format to times without one.
  const std::string time = "(" + minute + R"(:[0-5]\d|23:59:60)(\.\d+)?([Zz]|[+-])" + minute + ")?";
  const std::string seconds = R"(\d+(\.\d+)?S)";
  const std::string hours =
      R"(T(\d+H(\d+M)?()" + seconds + R"()?|\d+M()" + seconds + ")?|" + seconds + ")";
  const std::string days = R"((\d+Y(\d+M)?(\d+D)?|\d+M(\d+D)?|\d+D))";
  const std::string octet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
  const std::string hex = "[0-9a-fA-F]";
  const std::string label = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?";
  const std::string atom = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
  return {{"date", date},
          {"time", time},
          {"date-time", date + "[Tt]" + time},
          {"duration", "-?P(" + days + "(" + hours + ")?|" + hours + R"(|\d+W))"},
          {"uuid", hex + "{8}(-" + hex + "{4}){3}-" + hex + "{12}"},
          {"ipv4", octet + R"((\.)" + octet + "){3}"},
          {"hostname", label + R"((\.)" + label + R"()*\.?)"},
          {"email", atom + R"((\.)" + atom + ")*@" + label + R"((\.)" + label + ")*"},
          {"uri", R"([A-Za-z][A-Za-z0-9+.-]*:[^\x00- "<>\\]*)"}};
}

}  // namespace

struct Pattern::Code {
  std::string source;
  Owned<pcre2_code> compiled;
};

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source) {
  // PCRE2 counts steps afresh at each starting position, so the search is made part of the pattern.
  const std::string adapted = "(?s:.*?)(?:" + InPcre2Syntax(source) + ")";
  const Owned<pcre2_compile_context> context(pcre2_compile_context_create(nullptr),
                                             pcre2_compile_context_free);
  pcre2_set_compile_extra_options(context.get(),
                                  PCRE2_EXTRA_ALT_BSUX | PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
  int error = 0;
  size_t offset = 0;
  Owned<pcre2_code> compiled(pcre2_compile(Units(adapted), adapted.size(),
                                           PCRE2_UTF | PCRE2_ANCHORED | PCRE2_DOLLAR_ENDONLY |
                                               PCRE2_ALLOW_EMPTY_CLASS | PCRE2_NEVER_BACKSLASH_C,
                                           &error, &offset, context.get()),
                             pcre2_code_free);
  if (compiled == nullptr) {
    std::array<char, 256> reason = {};
    pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
    return absl::InvalidArgumentError(reason.data());
  }
  Pattern pattern;
  pattern.code_ = std::make_shared<Code>(Code{std::string(source), std::move(compiled)});
  return pattern;
}

bool Pattern::Finds(std::string_view text) const {
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                          pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), kMaxMatchSteps);
  pcre2_set_heap_limit(limits.get(), kMaxMatchHeapKib);
  return pcre2_match(code_->compiled.get(), Units(text), text.size(), 0, 0, match.get(),
                     limits.get()) >= 0;
}

const std::string& Pattern::source() const { return code_->source; }

size_t Pattern::size_bytes() const {
  size_t bytes = 0;
  pcre2_pattern_info(code_->compiled.get(), PCRE2_INFO_SIZE, &bytes);
  return bytes + code_->source.size();
}

const Pattern* FormatPattern(std::string_view format) {
  // Never destroyed, since a compilation may still be running when the process exits.
  static const auto* const patterns = [] {
    auto* made = new std::map<std::string, Pattern, std::less<>>;
    for (const auto& [name, source] : FormatSources()) {
      made->emplace(name, Pattern::Compile("^(" + source + ")$").value());
    }
    return made;
  }();
  const auto found = patterns->find(format);
  return found != patterns->end() ? &found->second : nullptr;
}

}  // namespace yoke
