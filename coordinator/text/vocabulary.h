// A BPE tokenizer as data, whichever kind of file it came from.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/status.h"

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
  bool is_fallback = false;  // A byte, for characters that have no token.
};

struct Vocabulary {
  std::vector<Token> tokens;                                // By id.
  std::vector<std::pair<std::string, std::string>> merges;  // As bytes, first applied first.
  // Regular expressions, applied in turn. Each match, and each gap between matches, is a piece.
  std::vector<std::string> split_patterns;
  bool normalize_nfc = false;
  // As in Gemma: merging starts from characters and not bytes, kSpaceMark is a space, and a run of
  // line breaks that is a token is taken whole.
  bool merges_characters = false;
  bool ignore_merges = false;    // A piece that is a token is taken whole.
  std::vector<TokenId> prefix;   // What opens a prompt: the BOS token, or nothing.
  std::vector<TokenId> end_ids;  // Every token that ends a turn.
};

// `id`, from a file, if it is below `count`.
absl::StatusOr<TokenId> CheckTokenId(int64_t id, size_t count);

// Files spell each byte as a printable character, such as "Ġ" for a space. This gives the bytes, or
// the spelling itself if it has other characters.
std::string FromByteLevel(std::string_view spelling);

// Vocabularies that merge characters spell a space like this.
inline constexpr char kSpaceMark[] = "▁";
std::string FromSpaceMarks(std::string_view spelling);

// Adds a merge that is spelled as "left right".
absl::Status AddMerge(std::string_view spelling, Vocabulary& vocabulary);

// How GPT-2 splits text, and so does the ByteLevel step of a tokenizer.json.
inline constexpr char kGpt2Pattern[] =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

}  // namespace yoke
