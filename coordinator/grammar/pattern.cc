#include "coordinator/grammar/pattern.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "absl/strings/str_format.h"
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

// As RFC 3986 has it, with an optional zone.
std::string Ipv6Source(const std::string& ipv4) {
  const std::string group = "[0-9a-fA-F]{1,4}";
  const auto groups_before = [&](int most) {
    return most == 0 ? "" : absl::StrFormat("((%s:){0,%d}%s)?", group, most - 1, group);
  };
  std::string before_last_two = "(" + group + ":){6}";
  for (int before = 0; before <= 5; ++before) {
    absl::StrAppendFormat(&before_last_two, "|%s::(%s:){%d}", groups_before(before), group,
                          5 - before);
  }
  return absl::StrFormat("((%s)(%s:%s|%s)|%s::%s|%s::)(%%[A-Za-z0-9._-]+)?", before_last_two, group,
                         group, ipv4, groups_before(6), group, groups_before(7));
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
  const std::string ipv4 = octet + R"((\.)" + octet + "){3}";
  const auto uuid = [&](const std::string& version, const std::string& variant) {
    return hex + "{8}-" + hex + "{4}-" + version + hex + "{3}-" + variant + hex + "{3}-" + hex +
           "{12}";
  };
  // pydantic takes international addresses.
  const std::string letters = R"(A-Za-z0-9\u00A1-\u{10FFFF})";
  const std::string atom = "[" + letters + "!#$%&'*+/=?^_`{|}~-]+";
  const std::string domain = "[" + letters + "]+(-+[" + letters + "]+)*";
  return {{"date", date},
          {"time", time},
          {"date-time", date + "[Tt]" + time},
          {"duration", "-?P(" + days + "(" + hours + ")?|" + hours + R"(|\d+W))"},
          {"uuid", uuid(hex, hex)},
          {"uuid1", uuid("1", "[89abAB]")},
          {"uuid3", uuid("3", "[89abAB]")},
          {"uuid4", uuid("4", "[89abAB]")},
          {"uuid5", uuid("5", "[89abAB]")},
          {"ipv4", ipv4},
          {"ipv6", Ipv6Source(ipv4)},
          {"hostname", label + R"((\.)" + label + R"()*\.?)"},
          {"email", atom + R"((\.)" + atom + ")*@" + domain + R"((\.)" + domain + ")*"},
          {"uri", R"([A-Za-z][A-Za-z0-9+.-]*:[^\x00- "<>\\]*)"}};
}

}  // namespace

struct Pattern::Code {
  std::string source;
  std::vector<Owned<pcre2_code>> readings;
};

absl::StatusOr<Pattern> Pattern::Compile(std::string_view source) {
  // PCRE2 counts steps afresh at each starting position, so the search is made part of the pattern.
  const std::string adapted = "(?s:.*?)(?:" + InPcre2Syntax(source) + ")";
  const Owned<pcre2_compile_context> context(pcre2_compile_context_create(nullptr),
                                             pcre2_compile_context_free);
  pcre2_set_compile_extra_options(context.get(),
                                  PCRE2_EXTRA_ALT_BSUX | PCRE2_EXTRA_ALLOW_SURROGATE_ESCAPES);
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_ANCHORED | PCRE2_DOLLAR_ENDONLY |
                                PCRE2_ALLOW_EMPTY_CLASS | PCRE2_NEVER_BACKSLASH_C;
  const bool has_classes = std::ranges::any_of(
      std::array{"\\w", "\\s", "\\b"},
      [&](const char* name) { return source.find(name) != std::string_view::npos; });
  Code code = {std::string(source)};
  for (const uint32_t options : {kOptions, kOptions | PCRE2_UCP}) {
    int error = 0;
    size_t offset = 0;
    code.readings.emplace_back(
        pcre2_compile(Units(adapted), adapted.size(), options, &error, &offset, context.get()),
        pcre2_code_free);
    if (code.readings.back() == nullptr) {
      std::array<char, 256> reason = {};
      pcre2_get_error_message(error, reinterpret_cast<PCRE2_UCHAR*>(reason.data()), reason.size());
      return absl::InvalidArgumentError(reason.data());
    }
    if (!has_classes) break;
  }
  Pattern pattern;
  pattern.code_ = std::make_shared<Code>(std::move(code));
  return pattern;
}

bool Pattern::Finds(std::string_view text) const {
  const Owned<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  const Owned<pcre2_match_context> limits(pcre2_match_context_create(nullptr),
                                          pcre2_match_context_free);
  pcre2_set_match_limit(limits.get(), kMaxMatchSteps);
  pcre2_set_heap_limit(limits.get(), kMaxMatchHeapKib);
  return std::ranges::any_of(code_->readings, [&](const Owned<pcre2_code>& reading) {
    return pcre2_match(reading.get(), Units(text), text.size(), 0, 0, match.get(), limits.get()) >=
           0;
  });
}

const std::string& Pattern::source() const { return code_->source; }

size_t Pattern::size_bytes() const {
  size_t bytes = 0;
  pcre2_pattern_info(code_->readings[0].get(), PCRE2_INFO_SIZE, &bytes);
  return bytes * code_->readings.size() + code_->source.size();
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
