#include "coordinator/text/tokenizer.h"

#include <algorithm>
#include <bitset>
#include <optional>

#include "common/files/errors.h"
#include "coordinator/text/byte_pairs.h"
#include "coordinator/text/normalizer.h"
#include "coordinator/text/splitter.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 29;  // Under 2 GiB even when NFC triples it.

// Finds the added and special tokens, which are matched before anything else is done to the text.
class WholeTokenTrie {
 public:
  explicit WholeTokenTrie(const std::vector<Token>& tokens) {
    for (TokenId id = 0; id < std::ssize(tokens); ++id) {
      const Token& token = tokens[id];
      const bool whole = token.kind == Token::Kind::kAdded || token.kind == Token::Kind::kSpecial;
      if (!whole || token.bytes.empty()) continue;
      first_bytes_.set(static_cast<uint8_t>(token.bytes[0]));
      size_t node = 0;
      for (const char byte : token.bytes) {
        node = edges_.try_emplace({node, byte}, edges_.size() + 1).first->second;
      }
      ends_.emplace(node, id);
    }
  }

  bool MayStartWith(char byte) const { return first_bytes_[static_cast<uint8_t>(byte)]; }

  // The longest one that `text` starts with.
  std::optional<TokenId> Match(std::string_view text) const {
    std::optional<TokenId> longest;
    size_t node = 0;
    for (const char byte : text) {
      const auto edge = edges_.find({node, byte});
      if (edge == edges_.end()) break;
      node = edge->second;
      if (const auto end = ends_.find(node); end != ends_.end()) longest = end->second;
    }
    return longest;
  }

 private:
  std::bitset<256> first_bytes_;
  absl::flat_hash_map<std::pair<size_t, char>, size_t> edges_;
  absl::flat_hash_map<size_t, TokenId> ends_;
};

// The length of the run of damaged characters that `text` starts with.
size_t InvalidUtf8Prefix(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Character next = FirstCharacter(text.substr(size));
    if (next.state == Utf8Character::State::kValid) break;
    size += next.size;
  }
  return size;
}

}  // namespace

struct Tokenizer::Tables {
  Tables(Vocabulary source, Splitter rules)
      : vocabulary(std::move(source)), splitter(std::move(rules)) {}

  // Encodes text that holds no whole tokens.
  absl::Status EncodePlain(std::string_view text, PairEncoder& encoder) const {
    while (!text.empty()) {
      std::string_view valid = text.substr(0, ValidUtf8Prefix(text));
      text.remove_prefix(valid.size());
      std::string normal;
      if (vocabulary.normalize_nfc) valid = normal = ToNfc(valid);
      if (vocabulary.merges_characters) valid = normal = FromSpaceMarks(valid);
      RETURN_IF_ERROR(
          splitter.Split(valid, [&](std::string_view piece) { encoder.Encode(piece); }));

      const size_t damaged = InvalidUtf8Prefix(text);
      if (damaged > 0) encoder.Encode(text.substr(0, damaged));
      text.remove_prefix(damaged);
    }
    return absl::OkStatus();
  }

  Vocabulary vocabulary;
  Splitter splitter;
  MergeTable merges{vocabulary};
  WholeTokenTrie whole_tokens{vocabulary.tokens};
};

absl::StatusOr<Tokenizer> Tokenizer::Create(Vocabulary vocabulary) {
  if (vocabulary.tokens.empty()) return Invalid("the tokenizer has no tokens");
  for (const auto* ids : {&vocabulary.prefix, &vocabulary.end_ids}) {
    for (const TokenId id : *ids)
      RETURN_IF_ERROR(CheckTokenId(id, vocabulary.tokens.size()).status());
  }
  std::vector<TokenId>& ends = vocabulary.end_ids;
  std::ranges::sort(ends);
  ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  ASSIGN_OR_RETURN(Splitter splitter, Splitter::Create(vocabulary.split_patterns));
  return Tokenizer(std::make_shared<const Tables>(std::move(vocabulary), std::move(splitter)));
}

absl::StatusOr<std::vector<TokenId>> Tokenizer::Encode(std::string_view text,
                                                       EncodeOptions options) const {
  if (text.size() >= kMaxTextBytes) {
    return Invalid("the text has %d bytes, and must have fewer than %d", text.size(),
                   kMaxTextBytes);
  }
  std::vector<TokenId> ids;
  if (options.add_bos) ids = tables_->vocabulary.prefix;
  PairEncoder encoder(tables_->merges, ids);
  const size_t total_bytes = text.size();
  std::span<const size_t>& plain = options.plain_bytes;
  for (size_t at = 0; at < text.size();) {
    if (!tables_->whole_tokens.MayStartWith(text[at])) {
      ++at;
      continue;
    }
    const size_t offset = total_bytes - text.size() + at;
    while (!plain.empty() && plain.front() < offset) plain = plain.subspan(1);
    const size_t room = plain.empty() ? text.size() : plain.front() - offset;
    const auto id = tables_->whole_tokens.Match(text.substr(at, room));
    if (!id) {
      ++at;
      continue;
    }
    const Token& token = tables_->vocabulary.tokens[*id];
    std::string_view before = text.substr(0, at);
    if (token.strip_left) before = TrimEnd(before, IsWhiteSpace);
    RETURN_IF_ERROR(tables_->EncodePlain(before, encoder));
    ids.push_back(*id);
    text.remove_prefix(at + token.bytes.size());
    if (token.strip_right) text = TrimStart(text, IsWhiteSpace);
    at = 0;
  }
  RETURN_IF_ERROR(tables_->EncodePlain(text, encoder));
  return ids;
}

std::string Tokenizer::Decode(std::span<const TokenId> ids) const {
  std::string bytes;
  for (const TokenId id : ids) {
    if (!IsSpecial(id)) bytes += Bytes(id);
  }
  return ToValidUtf8(bytes);
}

std::string_view Tokenizer::Bytes(TokenId id) const {
  if (id < 0 || id >= size()) return "";
  return tables_->vocabulary.tokens[id].bytes;
}

bool Tokenizer::IsSpecial(TokenId id) const {
  return id >= 0 && id < size() && tables_->vocabulary.tokens[id].kind == Token::Kind::kSpecial;
}

bool Tokenizer::IsAdded(TokenId id) const {
  return id >= 0 && id < size() && tables_->vocabulary.tokens[id].kind == Token::Kind::kAdded;
}

bool Tokenizer::EndsTurn(TokenId id) const { return std::ranges::binary_search(end_ids(), id); }

const std::vector<TokenId>& Tokenizer::end_ids() const { return tables_->vocabulary.end_ids; }

int Tokenizer::size() const { return static_cast<int>(tables_->vocabulary.tokens.size()); }

}  // namespace yoke
