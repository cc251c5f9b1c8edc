#include "coordinator/text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <vector>

#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr auto kOptions = static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE);

int CombiningClass(int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Whether nothing before `code` can combine with it or with what follows. That is so of U+11A7,
// but utf8proc would merge that into a Hangul syllable.
bool StartsAfresh(char32_t code) { return code < 0x300 || code == 0x11A7; }

void AppendDecomposed(char32_t code, std::vector<int32_t>& codes) {
  int32_t parts[4];  // The longest canonical decomposition.
  const auto count = utf8proc_decompose_char(static_cast<int32_t>(code), parts, std::size(parts),
                                             kOptions, nullptr);
  codes.insert(codes.end(), parts,
               parts + std::clamp<utf8proc_ssize_t>(count, 0, std::size(parts)));
}

// utf8proc_NFC would do all this, but it orders the marks in quadratic time.
void AppendComposed(std::vector<int32_t>& codes, std::string& text) {
  const auto is_mark = [](int32_t code) { return CombiningClass(code) != 0; };
  for (auto end = codes.begin(); end != codes.end();) {
    const auto start = std::find_if(end, codes.end(), is_mark);
    end = std::find_if_not(start, codes.end(), is_mark);
    if (!std::ranges::is_sorted(start, end, {}, CombiningClass)) {
      std::ranges::stable_sort(start, end, {}, CombiningClass);
    }
  }
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), kOptions));
  for (const int32_t code : codes) AppendUtf8(code, text);
}

}  // namespace

std::string ToNfc(std::string_view text) {
  std::string normal;
  std::vector<int32_t> codes;
  while (!text.empty()) {
    // A mark may follow the last of these.
    const size_t settled = std::max<size_t>(AsciiPrefix(text), 1) - 1;
    normal += text.substr(0, settled);
    text.remove_prefix(settled);
    const Utf8Character first = FirstCharacter(text);
    const std::string_view rest =
        TrimStart(text.substr(first.size), [](char32_t code) { return !StartsAfresh(code); });
    const std::string_view run = text.substr(0, text.size() - rest.size());
    text = rest;
    if (run.size() == first.size && StartsAfresh(first.code)) {
      normal += run;
      continue;
    }
    codes.clear();
    for (size_t at = 0; at < run.size();) {
      const Utf8Character next = FirstCharacter(run.substr(at));
      AppendDecomposed(next.code, codes);
      at += next.size;
    }
    AppendComposed(codes, normal);
  }
  return normal;
}

}  // namespace yoke
