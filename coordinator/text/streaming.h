// The way from generated tokens to the text that a client sees. Each object serves one stream.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "coordinator/text/tokenizer.h"

namespace yoke {

// Every piece returned is valid UTF-8, and the pieces join to Tokenizer::Decode of all the ids.
// Invalid bytes become U+FFFD, and special tokens give nothing.
class StreamDecoder {
 public:
  explicit StreamDecoder(Tokenizer tokenizer) : tokenizer_(std::move(tokenizer)) {}

  // The characters that `id` completes, which may be none. With `spell_special`, a special token
  // gives its spelling.
  std::string Push(TokenId id, bool spell_special = false);
  // At the end of the stream: U+FFFD if a character was left incomplete.
  std::string Finish();

 private:
  Tokenizer tokenizer_;
  std::string held_;
};

// Cuts a stream before the first stop string to be completed (of several that end together, the
// longest). The result does not depend on how the text is divided into pieces. Given valid UTF-8
// pieces and stops, it returns valid UTF-8. Each byte costs constant time for each stop.
class StopMatcher {
 public:
  // Empty strings are ignored.
  explicit StopMatcher(const std::vector<std::string>& stops);

  // The text that can no longer be part of a stop. After a stop it returns nothing more.
  std::string Push(std::string_view text);
  // At the end of the stream: what was held back in vain.
  std::string Finish();

  // The stop string that was met, if one was.
  const std::optional<std::string>& match() const { return match_; }

 private:
  // The Knuth-Morris-Pratt automaton of one stop string.
  struct Stop {
    explicit Stop(std::string stop);
    void Advance(char byte);

    std::string text;
    std::vector<size_t> fallback;
    size_t matched = 0;
  };

  std::vector<Stop> stops_;
  std::string held_;
  std::optional<std::string> match_;
};

}  // namespace yoke
