#include "coordinator/text/vocabulary.h"

#include <array>

#include "absl/strings/str_replace.h"
#include "common/files/errors.h"
#include "common/files/metadata.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

// A visible Latin-1 character stands for itself, and the 68 other bytes take the codes from 256 on.
constexpr auto kByteOfCode = [] {
  std::array<int, 256 + 68> bytes{};
  bytes.fill(-1);
  int spare = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool visible = (byte > ' ' && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    bytes[visible ? byte : spare++] = byte;
  }
  return bytes;
}();

}  // namespace

absl::StatusOr<TokenId> CheckTokenId(int64_t id, size_t count) {
  if (id < 0 || std::cmp_greater_equal(id, count)) {
    return Invalid("the token id %d is outside the vocabulary of %d", id, count);
  }
  return static_cast<TokenId>(id);
}

std::string FromByteLevel(std::string_view spelling) {
  std::string bytes;
  for (size_t at = 0; at < spelling.size();) {
    const Utf8Character next = FirstCharacter(spelling.substr(at));
    if (next.code >= kByteOfCode.size() || kByteOfCode[next.code] < 0) return std::string(spelling);
    bytes += static_cast<char>(kByteOfCode[next.code]);
    at += next.size;
  }
  return bytes;
}

std::string FromSpaceMarks(std::string_view spelling) {
  return absl::StrReplaceAll({spelling.data(), spelling.size()}, {{kSpaceMark, " "}});
}

absl::Status AddMerge(std::string_view spelling, Vocabulary& vocabulary) {
  const size_t space = spelling.find(' ', 1);
  if (space == std::string_view::npos) return Invalid("the merge %s is no pair", Quoted(spelling));
  const auto bytes = vocabulary.merges_characters ? FromSpaceMarks : FromByteLevel;
  vocabulary.merges.emplace_back(bytes(spelling.substr(0, space)),
                                 bytes(spelling.substr(space + 1)));
  return absl::OkStatus();
}

}  // namespace yoke
