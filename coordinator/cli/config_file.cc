#include "coordinator/cli/config_file.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "common/base/arithmetic.h"
#include "common/files/errors.h"
#include "common/files/small_file.h"

namespace yoke {
namespace {

constexpr char kVersion[] = "1";
constexpr size_t kMostKeyBytes = 64;

size_t EditDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (letter == to[i - 1] ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({replaced, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

// A word that is cut short is nearer to the whole than to any other word of its own length.
std::string NearestKey(const std::string& key, const ConfigKeys& keys) {
  const std::string lower = absl::AsciiStrToLower(key);
  return std::ranges::min(std::views::keys(keys), {}, [&](const std::string& valid) {
    return std::pair(!valid.starts_with(lower), EditDistance(lower, valid));
  });
}

// A value runs to the end of the line or to a comment, unless it is in quotes.
absl::StatusOr<std::string> ReadValue(absl::string_view text) {
  text = absl::StripAsciiWhitespace(text);
  if (text.empty() || text[0] == '#') return Invalid("the value is missing");
  if (text[0] != '"' && text[0] != '\'') {
    const size_t comment = std::min(text.find(" #"), text.find("\t#"));
    return std::string(absl::StripAsciiWhitespace(text.substr(0, comment)));
  }
  const size_t end = text.find(text[0], 1);
  if (end == absl::string_view::npos) return Invalid("the closing quote is missing");
  const absl::string_view rest = absl::StripAsciiWhitespace(text.substr(end + 1));
  if (!rest.empty() && rest[0] != '#') return Invalid("text follows the closing quote");
  return std::string(text.substr(1, end - 1));
}

absl::Status AddLine(const std::string& place, absl::string_view line, const ConfigKeys& keys,
                     std::vector<Setting>& settings) {
  if (line.find('\0') != absl::string_view::npos) return Invalid("the file is not in UTF-8");
  const size_t equals = line.find('=');
  if (equals == absl::string_view::npos || equals == 0) return Invalid("expected KEY = VALUE");
  const std::string key(
      absl::StripAsciiWhitespace(line.substr(0, std::min(equals, kMostKeyBytes))));
  if (key != "version" && !keys.contains(key)) {
    return Invalid("unknown key \"%s\"; the nearest valid key is \"%s\"", key,
                   NearestKey(key, keys));
  }
  ASSIGN_OR_RETURN(std::string value, ReadValue(line.substr(equals + 1)));
  if (key == "version") {
    if (value == kVersion) return absl::OkStatus();
    return Invalid("this Yoke reads only version %s of the format", kVersion);
  }
  const auto first = std::ranges::find(settings, key, &Setting::key);
  if (first != settings.end() && !keys.at(key).may_repeat) {
    return Invalid("%s is set already, at %s", key, first->place);
  }
  settings.push_back({place, key, std::move(value)});
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<Setting>> ReadConfigFile(const std::string& path,
                                                    const ConfigKeys& keys) {
  ASSIGN_OR_RETURN(std::string text, ReadSmallFile(path, kMib));
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  std::vector<Setting> settings;
  for (int number = 0; absl::string_view line : absl::StrSplit(text, '\n')) {
    const std::string place = absl::StrCat(path, ":", ++number);
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line[0] == '#' || line[0] == ';') continue;
    RETURN_IF_ERROR(InFile(place, AddLine(place, line, keys, settings)));
  }
  return settings;
}

}  // namespace yoke
