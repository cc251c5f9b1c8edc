// Reads a text of which only the start may have arrived.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace yoke {

inline constexpr std::string_view kSpaces = " \t\r\n";

// Each method answers as if the text were complete, and notes whether more text could have changed
// its answer. So what a parser concludes while undecided() is false holds for every longer text.
class Cursor {
 public:
  using Literals = std::initializer_list<std::string_view>;

  explicit Cursor(std::string_view text) : text_(text) {}

  size_t position() const { return position_; }
  bool undecided() const { return undecided_; }
  std::string_view Since(size_t start) const { return text_.substr(start, position_ - start); }

  // The next byte, unless the text ends here.
  std::optional<char> Peek() {
    if (position_ < text_.size()) return text_[position_];
    undecided_ = true;
    return std::nullopt;
  }

  void Advance() { ++position_; }
  void SkipSpaces() { MoveTo(text_.find_first_not_of(kSpaces, position_)); }
  void SkipRest() { MoveTo(std::string_view::npos); }

  // These stop at the start of what they look for. If that is missing they go to the end.
  bool SkipTo(std::string_view literal) { return MoveTo(text_.find(literal, position_)); }
  bool SkipToAnyOf(std::string_view bytes) { return MoveTo(text_.find_first_of(bytes, position_)); }

  // Whether the literals come next, each after any white space.
  bool Sees(Literals literals) { return EndOf(literals).has_value(); }

  // Like Sees, but also moves past them.
  bool Take(Literals literals) {
    const std::optional<size_t> end = EndOf(literals);
    position_ = end.value_or(position_);
    return end.has_value();
  }

 private:
  bool MoveTo(size_t found) {
    position_ = std::min(found, text_.size());
    return Peek().has_value();
  }

  std::optional<size_t> EndOf(Literals literals) {
    size_t end = position_;
    for (const std::string_view literal : literals) {
      end = std::min(text_.find_first_not_of(kSpaces, end), text_.size());
      if (!text_.substr(end).starts_with(literal)) {
        undecided_ = undecided_ || literal.starts_with(text_.substr(end));
        return std::nullopt;
      }
      end += literal.size();
    }
    return end;
  }

  std::string_view text_;
  size_t position_ = 0;
  bool undecided_ = false;
};

}  // namespace yoke
