// Sets of Unicode code points.
#pragma once

#include <initializer_list>
#include <string_view>
#include <vector>

namespace yoke {

class CharacterSet {
 public:
  struct Range {
    char32_t first, last;
  };

  CharacterSet() = default;
  CharacterSet(std::initializer_list<Range> ranges);
  static CharacterSet Of(std::u32string_view characters);
  // What text can hold: all but the surrogates.
  static CharacterSet All();

  CharacterSet Plus(const CharacterSet& other) const;
  CharacterSet Minus(const CharacterSet& other) const;
  CharacterSet Within(const CharacterSet& other) const { return Minus(Minus(other)); }
  bool Contains(char32_t code) const;

  // Ascending, and none touches the next.
  const std::vector<Range>& ranges() const { return ranges_; }

 private:
  void Add(Range range);

  std::vector<Range> ranges_;
};

}  // namespace yoke
