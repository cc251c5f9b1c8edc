// Keeps a client's text from becoming control tokens on its way through a chat template.
#pragma once

#include <bitset>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "common/base/status.h"
#include "coordinator/text/chat_template.h"
#include "coordinator/text/tokenizer.h"

namespace yoke {

// The spellings that only the template may turn into tokens: the special tokens, and the added ones
// that are tags or that the template mentions. Vocabularies flag neither <tool_call> nor DeepSeek's
// <｜User｜> as special.
class Markers {
 public:
  Markers(const Tokenizer& tokenizer, const absl::StatusOr<ChatTemplate>& chat_template);

  // Whether `text` starts with a marker, or could if more followed.
  bool MayStartAt(std::string_view text) const;
  // Whether it could complete one that a template opens, as in '<' + key + '>'.
  bool MayContinueAt(std::string_view text) const;

 private:
  void Add(std::string_view spelling);

  std::bitset<256> first_bytes_;
  absl::flat_hash_set<std::string> spellings_, prefixes_;
  // Without some of the punctuation at the start, and also without some of that at the end.
  absl::flat_hash_set<std::string> tails_, middles_;
};

// For one prompt. A random number is put after the first character of each possible marker in the
// client's text. That survives whatever a template does to text, such as `tojson`, and hides the
// marker from the template's own tests. Encode takes the number out again, and so knows the place.
class MarkerGuard {
 public:
  // Both must outlive the guard.
  MarkerGuard(const Tokenizer& tokenizer, const Markers& markers);

  std::string Guard(std::string_view text) const;
  // Every string and key of `value`.
  nlohmann::ordered_json Guard(const nlohmann::ordered_json& value) const;
  std::string Guard(const std::string& text) const { return Guard(std::string_view(text)); }

  // These take what the template has rendered from guarded text.
  std::string Unguard(std::string_view rendered) const;
  absl::StatusOr<std::vector<TokenId>> Encode(std::string_view rendered) const;

 private:
  std::string Unguard(std::string_view rendered, std::vector<size_t>& guarded_bytes) const;

  const Tokenizer& tokenizer_;
  const Markers& markers_;
  std::string nonce_;
};

}  // namespace yoke
