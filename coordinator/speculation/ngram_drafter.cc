#include "coordinator/speculation/ngram_drafter.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace yoke {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kHashBits = 16;
constexpr int kMostCandidates = 64;

void LearnChance(double& chance, bool was_right) {
  constexpr double kRate = 1.0 / 16;
  chance += ((was_right ? 1 : 0) - chance) * kRate;
}

uint32_t HashOfEnd(NgramDrafter::Tokens tokens) {
  constexpr uint32_t kGolden = 0x9E3779B1;
  uint32_t hash = 0;
  for (const int32_t token : tokens.last(kShortestMatch)) hash = (hash + token) * kGolden;
  return hash >> (32 - kHashBits);
}

}  // namespace

Draft NgramDrafter::Propose(Tokens tokens, int count) {
  if (longest_by_hash_.empty()) {
    longest_by_hash_.resize(size_t{1} << kHashBits);
    while (shorter_.size() <= tokens.size()) Index(tokens.first(shorter_.size()));
    match_ = Search(tokens);
  }
  while (shorter_.size() <= tokens.size()) Follow(tokens.first(shorter_.size()));

  Draft draft;
  const Tokens source = tokens.subspan(match_.next);
  for (int i = 0; i < count && match_.length > 0; ++i) {
    draft.tokens.push_back(source[i % source.size()]);  // A short source is a loop.
    draft.chances.push_back(ChanceAfter(match_.length + i));
  }
  return draft;
}

void NgramDrafter::Follow(Tokens tokens) {
  Index(tokens);
  const bool was_right = match_.length > 0 && tokens[match_.next] == tokens.back();
  if (match_.length > 0) LearnChance(ChanceAfter(match_.length), was_right);
  match_ = was_right ? Match{match_.next + 1, match_.length + 1} : Search(tokens);
}

void NgramDrafter::Index(Tokens tokens) {
  const auto length = static_cast<int>(tokens.size());
  shorter_.push_back(
      length < kShortestMatch ? 0 : std::exchange(longest_by_hash_[HashOfEnd(tokens)], length));
}

// The longest match, and the latest of those.
NgramDrafter::Match NgramDrafter::Search(Tokens tokens) const {
  Match best;
  int next = shorter_[tokens.size()];
  for (int tries = 0; next > 0 && tries < kMostCandidates; ++tries, next = shorter_[next]) {
    const Tokens before = tokens.first(next).last(std::min(next, kLongestMatch));
    const auto length = static_cast<int>(
        std::mismatch(before.rbegin(), before.rend(), tokens.rbegin()).first - before.rbegin());
    if (length >= kShortestMatch && length > best.length) best = {next, length};
  }
  return best;
}

double& NgramDrafter::ChanceAfter(int length) {
  return chances_[std::bit_width(static_cast<unsigned>(std::min(length, kLongestMatch))) - 2];
}

}  // namespace yoke
