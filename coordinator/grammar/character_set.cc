#include "coordinator/grammar/character_set.h"

#include <algorithm>

namespace yoke {

CharacterSet::CharacterSet(std::initializer_list<Range> ranges) {
  for (const Range range : ranges) Add(range);
}

CharacterSet CharacterSet::Of(std::u32string_view characters) {
  CharacterSet set;
  for (const char32_t code : characters) set.Add({code, code});
  return set;
}

CharacterSet CharacterSet::All() { return {{0, 0xD7FF}, {0xE000, 0x10FFFF}}; }

void CharacterSet::Add(Range range) {
  const auto begin = std::ranges::partition_point(
      ranges_, [&](Range other) { return other.last + 1 < range.first; });
  auto end = begin;
  for (; end != ranges_.end() && end->first <= range.last + 1; ++end) {
    range = {std::min(range.first, end->first), std::max(range.last, end->last)};
  }
  ranges_.insert(ranges_.erase(begin, end), range);
}

CharacterSet CharacterSet::Plus(const CharacterSet& other) const {
  CharacterSet sum = *this;
  for (const Range range : other.ranges_) sum.Add(range);
  return sum;
}

CharacterSet CharacterSet::Minus(const CharacterSet& other) const {
  CharacterSet rest;
  for (Range range : ranges_) {
    for (const Range cut : other.ranges_) {
      if (cut.last < range.first || cut.first > range.last) continue;
      if (cut.first > range.first) rest.ranges_.push_back({range.first, cut.first - 1});
      range.first = cut.last + 1;
    }
    if (range.first <= range.last) rest.ranges_.push_back(range);
  }
  return rest;
}

bool CharacterSet::Contains(char32_t code) const {
  return std::ranges::any_of(
      ranges_, [&](Range range) { return range.first <= code && code <= range.last; });
}

}  // namespace yoke
