// Text to token ids and back.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/status.h"
#include "coordinator/text/vocabulary.h"

namespace yoke {

struct EncodeOptions {
  // Opens with the BOS token if the model asks for one. A rendered chat already has its own.
  bool add_bos = false;
  // Ascending offsets. The spelling of a special or an added token is encoded as ordinary text
  // where it covers one of these bytes.
  std::span<const size_t> plain_bytes;
};

// Immutable, cheap to copy, and safe to use from any number of threads.
class Tokenizer {
 public:
  // Fails with InvalidArgument if an id or a pattern makes no sense.
  static absl::StatusOr<Tokenizer> Create(Vocabulary vocabulary);

  // Takes time close to linear in the length. Bytes that are not UTF-8 are encoded as they are.
  // Fails with InvalidArgument only on 512 MiB or more, or if a splitting rule gives up.
  absl::StatusOr<std::vector<TokenId>> Encode(std::string_view text,
                                              EncodeOptions options = {}) const;

  // The text of `ids`, as a StreamDecoder would give it: valid UTF-8, without special tokens.
  std::string Decode(std::span<const TokenId> ids) const;

  // The raw bytes of a token, which may be part of a character. A special token gives its
  // spelling. Any id that has no token, such as a padding row of the model, gives nothing.
  std::string_view Bytes(TokenId id) const;
  bool IsSpecial(TokenId id) const;
  bool IsAdded(TokenId id) const;
  bool EndsTurn(TokenId id) const;

  // Ascending. Empty if the model names no such token.
  const std::vector<TokenId>& end_ids() const;
  // One more than the highest id. A model may have more rows than this.
  int size() const;

 private:
  struct Tables;
  explicit Tokenizer(std::shared_ptr<const Tables> tables) : tables_(std::move(tables)) {}

  std::shared_ptr<const Tables> tables_;
};

}  // namespace yoke
