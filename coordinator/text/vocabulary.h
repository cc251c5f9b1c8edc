// A byte-level BPE tokenizer as data, whichever kind of file it came from.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace yoke {

using TokenId = int32_t;

struct Token {
  enum class Kind : uint8_t {
    kUnused,   // A padding row: never produced by encoding, and decoded as nothing.
    kMerged,   // A byte or the result of a merge.
    kAdded,    // Matched whole before splitting, and shown to the user, as `<think>` is.
    kSpecial,  // Matched whole before splitting, and hidden from the user, as `<|im_end|>` is.
  };

  std::string bytes;
  Kind kind = Kind::kUnused;
  // Whether a token that is matched whole also swallows the white space on that side.
  bool strip_left = false;
  bool strip_right = false;
};

struct Vocabulary {
  std::vector<Token> tokens;                                // By id.
  std::vector<std::pair<std::string, std::string>> merges;  // As bytes, first applied first.
  // Regular expressions, applied in turn. Each match, and each gap between matches, is a piece.
  std::vector<std::string> split_patterns;
  bool normalize_nfc = false;
  bool ignore_merges = false;    // A piece that is a token is taken whole.
  std::vector<TokenId> prefix;   // What opens a prompt: the BOS token, or nothing.
  std::vector<TokenId> end_ids;  // Every token that ends a turn.
  std::optional<TokenId> bos;
  std::optional<TokenId> eos;
};

}  // namespace yoke
