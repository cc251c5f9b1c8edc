// Reads a text of which only the start may have arrived.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>

namespace yoke {

inline constexpr std::string_view kSpaces = " \t\r\n";

inline std::string_view WithoutFirstSpaces(std::string_view text) {
  return text.substr(std::min(text.find_first_not_of(kSpaces), text.size()));
}

inline std::string_view WithoutFinalSpaces(std::string_view text) {
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

// Each method answers as if the text were complete, and notes whether more text could have changed
// its answer. So what a parser concludes while undecided() is false holds for every longer text.
class Cursor {
 public:
  // `is_complete` says that no more text will come.
  Cursor(std::string_view text, bool is_complete) : text_(text), is_complete_(is_complete) {}

  size_t position() const { return position_; }
  // Whether any answer so far depended on where the text ends.
  bool ran_out() const { return ran_out_; }
  bool undecided() const { return ran_out_ && !is_complete_; }
  std::string_view Since(size_t start) const { return text_.substr(start, position_ - start); }
  std::string_view Rest() const { return text_.substr(position_); }

  // The next byte, unless the text ends here.
  std::optional<char> Peek() {
    if (position_ < text_.size()) return text_[position_];
    ran_out_ = true;
    return std::nullopt;
  }

  void Advance(size_t bytes = 1) { position_ += bytes; }
  void Rewind(size_t position) { position_ = position; }

  // These return false if they reach the end.
  bool SkipAll(std::string_view bytes) { return MoveTo(text_.find_first_not_of(bytes, position_)); }
  bool SkipToAnyOf(std::string_view bytes) { return MoveTo(text_.find_first_of(bytes, position_)); }

  // Whether `literal` comes next, after any white space.
  bool Sees(std::string_view literal) {
    const std::string_view next = WithoutFirstSpaces(Rest());
    if (next.starts_with(literal)) return true;
    ran_out_ = ran_out_ || literal.starts_with(next);
    return false;
  }

  // Like Sees, but also moves past it.
  bool Take(std::string_view literal) {
    if (!Sees(literal)) return false;
    position_ = text_.find_first_not_of(kSpaces, position_) + literal.size();
    return true;
  }

  // Whether only white space is left.
  bool SeesEnd() {
    const bool at_end = WithoutFirstSpaces(Rest()).empty();
    ran_out_ = ran_out_ || at_end;
    return at_end;
  }

  // Whether only white space is left of the line.
  bool SeesLineEnd() {
    const size_t start = position_;
    const bool ends = !SkipAll(" \t\r") || Peek() == '\n';
    Rewind(start);
    return ends;
  }

 private:
  bool MoveTo(size_t found) {
    position_ = std::min(found, text_.size());
    return Peek().has_value();
  }

  std::string_view text_;
  bool is_complete_;
  size_t position_ = 0;
  bool ran_out_ = false;
};

}  // namespace yoke
