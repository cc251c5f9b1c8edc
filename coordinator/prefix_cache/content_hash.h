// Names for cached prefixes that are the same in every process.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>

namespace yoke {

using TokenSpan = std::span<const int32_t>;

struct ContentHash;

// An image stands in a prompt as a negative key, which holds only within one process. This gives
// the content behind each key.
using ImageHashes = std::map<int32_t, ContentHash>;

// A 128-bit XXH3. Files on disk are named by these, so no result may change.
struct ContentHash {
  static ContentHash Of(std::span<const std::byte> bytes);
  static ContentHash Of(std::string_view text) { return Of(std::as_bytes(std::span(text))); }

  // Of this content, followed by more.
  ContentHash Then(ContentHash next) const;
  ContentHash Then(TokenSpan tokens, const ImageHashes& images) const;

  std::string Hex() const;
  auto operator<=>(const ContentHash&) const = default;

  uint64_t high = 0;
  uint64_t low = 0;
};

}  // namespace yoke
