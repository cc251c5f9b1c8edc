#include "coordinator/topology/smi_rows.h"

#include <algorithm>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace yoke {
namespace {

struct Word {
  std::string text;
  int line = 0;
};

bool IsDigit(char c) { return absl::ascii_isdigit(c); }

// Leaves capitals, digits and the marks of a CPU list. The header's underlining, such as "[4m",
// often outlives its escape character.
std::string Clean(const std::string& pasted) {
  const std::string text = absl::StrReplaceAll(
      pasted, {{"\u2013", "-"}, {"\\t", " "}, {"\\n", "\n"}, {"&nbsp;", " "}, {"\r\n", "\n"}});
  std::string clean;
  for (size_t i = 0; i < text.size(); ++i) {
    char c = text[i];
    if (c == '[') {
      const size_t end = text.find_first_not_of("0123456789;", i + 1);
      if (end != std::string::npos && text[end] == 'm') i = end;
    }
    if (c == '\r') c = '\n';
    const bool kept = absl::ascii_isalnum(c) || absl::StrContains("-,/_:.\n", c);
    clean += kept ? absl::ascii_toupper(c) : ' ';
  }
  return clean;
}

std::vector<Word> SplitWords(const std::string& pasted) {
  std::vector<Word> words;
  bool is_open_list = false;
  for (int number = 0; const absl::string_view line : absl::StrSplit(Clean(pasted), '\n')) {
    ++number;
    for (const absl::string_view word : absl::StrSplit(line, ' ', absl::SkipEmpty())) {
      // People shorten long CPU lists, and put spaces in them.
      const bool continues_list =
          !words.empty() && words.back().line == number && is_open_list && IsDigit(word[0]);
      is_open_list = IsDigit(word[0]) && word.back() == ',';
      const std::string text(IsDigit(word[0]) ? word.substr(0, word.find_last_not_of(",.") + 1)
                                              : word);
      if (continues_list) {
        words.back().text += "," + text;
      } else {
        words.push_back({text, number});
      }
    }
  }
  return words;
}

std::optional<int> NumberAfter(const std::string& prefix, const std::string& word) {
  int number = 0;
  if (!word.starts_with(prefix) || !IsDigit(word[prefix.size()]) ||
      !absl::SimpleAtoi(word.substr(prefix.size()), &number)) {
    return std::nullopt;
  }
  return number;
}

bool IsPeerStatus(const std::string& word) {
  constexpr const char* kStatuses[] = {"OK", "NS", "CNS", "GNS", "TNS", "DR", "U"};
  return std::ranges::count(kStatuses, word) > 0;
}

bool IsCell(const std::string& word) {
  const v1::GpuLink link = ReadSmiCell(word);
  return word == "X" || IsPeerStatus(word) || link.nvlinks() > 0 ||
         link.path() != v1::PCIE_PATH_UNKNOWN;
}

bool IsValue(const std::string& word) {
  return word == "N/A" || (word.find_first_not_of("0123456789,-") == std::string::npos &&
                           std::ranges::any_of(word, IsDigit));
}

class Scanner {
 public:
  explicit Scanner(const std::string& text) : words_(SplitWords(text)) {}

  // Has no rows at the end of the text.
  SmiTable NextTable() {
    SmiTable table;
    while (next_ < words_.size()) {
      const std::optional<int> gpu = NumberAfter("GPU", Text(next_));
      if (gpu && (IsCell(Text(next_ + 1)) || IsDueRow(table, *gpu))) {
        if (!table.rows.empty() && *gpu <= table.rows.back().gpu) break;
        table.rows.push_back(ReadRow(*gpu, table));
      } else if (StartsHeader()) {
        if (!table.rows.empty()) break;
        table = ReadHeader();
      } else {
        ++next_;
      }
    }
    return table;
  }

 private:
  const std::string& Text(size_t index) const {
    static const std::string none;
    return index < words_.size() ? words_[index].text : none;
  }

  // Whether the header names this GPU next, and the rows have begun.
  bool IsDueRow(const SmiTable& table, int gpu) const {
    return !table.rows.empty() && table.rows.size() < table.header_gpus.size() &&
           table.header_gpus[table.rows.size()] == gpu &&
           words_[next_].line > words_[next_ - 1].line;
  }

  bool StartsHeader() const {
    const std::string& second = Text(next_ + 1);
    return NumberAfter("GPU", Text(next_)) &&
           (NumberAfter("GPU", second) || second == "CPU" || second.starts_with("NIC") ||
            second.starts_with("MLX"));
  }

  SmiTable ReadHeader() {
    SmiTable table;
    while (const std::optional<int> gpu = NumberAfter("GPU", Text(next_))) {
      if (!table.header_gpus.empty() && *gpu <= table.header_gpus.back()) break;
      table.header_gpus.push_back(*gpu);
      ++next_;
    }
    for (; next_ < words_.size() && !NumberAfter("GPU", Text(next_)); ++next_) {
      if (Text(next_) == "AFFINITY" || Text(next_) == "ID") ++table.value_columns;
    }
    return table;
  }

  // A line that has nothing but cells and values is the rest of a row that was wrapped.
  bool ContinuesRow() const {
    if (next_ >= words_.size()) return false;
    const int line = words_[next_].line;
    if (line == words_[next_ - 1].line) return true;
    for (size_t i = next_; i < words_.size() && words_[i].line == line; ++i) {
      if (!IsCell(Text(i)) && !IsValue(Text(i))) return false;
    }
    return true;
  }

  bool StaysOnLine() const {
    return next_ < words_.size() && words_[next_].line == words_[next_ - 1].line;
  }

  SmiRow ReadRow(int gpu, const SmiTable& table) {
    SmiRow row{.line = words_[next_++].line, .gpu = gpu};
    while (ContinuesRow() && IsCell(Text(next_))) row.cells.push_back(Text(next_++));
    if (StaysOnLine() && (!IsValue(Text(next_)) || Text(next_) == "N/A")) row.rest = Text(next_);
    // A number below a full row is a date, a line's number or the like.
    const int64_t columns = table.value_columns > 0 || table.rows.empty()
                                ? table.value_columns
                                : std::ssize(table.rows[0].values);
    const auto has_room = [&] {
      return StaysOnLine() || columns == 0 || std::ssize(row.values) < columns;
    };
    while (ContinuesRow() && IsValue(Text(next_)) && has_room())
      row.values.push_back(Text(next_++));
    return row;
  }

  const std::vector<Word> words_;
  size_t next_ = 0;
};

bool IsOfPeerAccess(const SmiTable& table) {
  return std::ranges::any_of(
      table.rows, [&](const SmiRow& row) { return std::ranges::any_of(row.cells, IsPeerStatus); });
}

}  // namespace

SmiTable FindSmiTable(const std::string& text) {
  SmiTable headless;
  for (Scanner scanner(text);;) {
    SmiTable table = scanner.NextTable();
    if (table.rows.empty()) return headless;
    if (IsOfPeerAccess(table)) continue;
    if (!table.header_gpus.empty()) return table;
    // Prose can look like a row, so a matrix with a header wins wherever it stands.
    if (table.rows.size() > headless.rows.size()) headless = std::move(table);
  }
}

v1::GpuLink ReadSmiCell(const std::string& cell) {
  v1::GpuLink link;
  link.set_nvlinks(NumberAfter("NV", cell).value_or(0));
  // Old drivers say SOC.
  if (v1::PciePath path{};
      v1::PciePath_Parse("PCIE_PATH_" + (cell == "SOC" ? "SYS" : cell), &path)) {
    link.set_path(path);
  }
  return link;
}

}  // namespace yoke
