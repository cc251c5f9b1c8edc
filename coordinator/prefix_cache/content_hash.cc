#include "coordinator/prefix_cache/content_hash.h"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "absl/strings/str_format.h"

namespace yoke {

ContentHash ContentHash::Of(std::span<const std::byte> bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.high64, hash.low64};
}

ContentHash ContentHash::Then(ContentHash next) const {
  const std::array both = {*this, next};
  return Of(std::as_bytes(std::span(both)));
}

ContentHash ContentHash::Then(TokenSpan tokens, const ImageHashes& images) const {
  std::vector<int32_t> words;
  words.reserve(tokens.size());
  for (const int32_t token : tokens) {
    words.push_back(std::max(token, -1));
    if (token >= 0) continue;
    const auto image = std::bit_cast<std::array<int32_t, 4>>(images.at(token));
    words.insert(words.end(), image.begin(), image.end());
  }
  return Then(Of(std::as_bytes(std::span(words))));
}

std::string ContentHash::Hex() const { return absl::StrFormat("%016x%016x", high, low); }

}  // namespace yoke
