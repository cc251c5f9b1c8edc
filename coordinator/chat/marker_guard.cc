#include "coordinator/chat/marker_guard.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "coordinator/chat/dialect.h"
#include "coordinator/text/jinja/strings.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Only so much of a marker is indexed, since its parts take quadratic room.
constexpr size_t kMaxMarkerBytes = 64;

bool IsPunctuation(char32_t code) { return code < 0x80 && absl::ascii_ispunct(code); }

bool IsMarker(std::string_view spelling, const absl::StatusOr<ChatTemplate>& chat_template) {
  if (spelling.starts_with('<') && spelling.ends_with('>')) return true;
  // Some vocabularies add runs of white space, or plain words.
  const auto is_plain = [](char32_t code) { return jinja::IsSpace(code) || jinja::IsLetter(code); };
  if (TrimStart(spelling, is_plain).empty()) return false;
  return (chat_template.ok() && chat_template->Mentions(spelling)) ||
         std::ranges::any_of(Dialects(), [&](const ChatDialect* dialect) {
           return dialect->tags != nullptr && dialect->Uses(spelling);
         });
}

std::string NewNonce() {
  thread_local std::random_device source;
  constexpr uint32_t kBound = 100'000'000;
  return absl::StrFormat("%08d%08d", source() % kBound, source() % kBound);
}

}  // namespace

Markers::Markers(const Tokenizer& tokenizer, const absl::StatusOr<ChatTemplate>& chat_template) {
  for (TokenId id = 0; id < tokenizer.size(); ++id) {
    const std::string_view spelling = tokenizer.Bytes(id);
    if (tokenizer.IsSpecial(id) || (tokenizer.IsAdded(id) && IsMarker(spelling, chat_template))) {
      Add(spelling);
    }
  }
  // Templates look for these in a message even where they are not tokens.
  Add(ReasoningMarkers().open);
  Add(ReasoningMarkers().close);
  Add("<tool_response>");
}

void Markers::Add(std::string_view spelling) {
  if (spelling.empty()) return;
  first_bytes_.set(static_cast<uint8_t>(spelling.front()));
  const std::string_view start = spelling.substr(0, kMaxMarkerBytes);
  spellings_.emplace(start);
  for (size_t size = 1; size < start.size(); ++size) prefixes_.emplace(start.substr(0, size));
  const size_t core_start = start.size() - TrimStart(start, IsPunctuation).size();
  const size_t core_end = std::max(core_start + 1, TrimEnd(start, IsPunctuation).size());
  for (size_t first = 1; first <= core_start && first < start.size(); ++first) {
    tails_.emplace(start.substr(first));
    for (size_t end = core_end; end < start.size(); ++end) {
      middles_.emplace(start.substr(first, end - first));
    }
  }
}

bool Markers::MayStartAt(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text.front())]) return false;
  for (size_t size = 1; size <= text.size(); ++size) {
    const absl::string_view start = absl::string_view(text.data(), text.size()).substr(0, size);
    if (spellings_.contains(start)) return true;
    if (!prefixes_.contains(start)) return false;
  }
  return true;
}

bool Markers::MayContinueAt(std::string_view text) const {
  const absl::string_view whole(text.data(), text.size());
  for (size_t size = 1; size <= std::min(text.size(), kMaxMarkerBytes); ++size) {
    if (tails_.contains(whole.substr(0, size))) return true;
  }
  return text.size() <= kMaxMarkerBytes &&
         middles_.contains(absl::string_view(text.data(), text.size()));
}

MarkerGuard::MarkerGuard(const Tokenizer& tokenizer, const Markers& markers)
    : tokenizer_(tokenizer), markers_(markers), nonce_(NewNonce()) {}

std::string MarkerGuard::Guard(std::string_view text) const {
  // Templates trim, so what stands next to the white space at either end may meet their own text.
  const std::string_view body = TrimEnd(text, jinja::IsSpace);
  const size_t first = body.size() - TrimStart(body, jinja::IsSpace).size();
  std::string guarded;
  guarded.reserve(text.size());
  size_t copied = 0;
  for (size_t at = first; at < body.size(); ++at) {
    const std::string_view rest = body.substr(at);
    if (!markers_.MayStartAt(rest) && !(at == first && markers_.MayContinueAt(rest))) continue;
    at += FirstCharacter(rest).size - 1;
    guarded.append(text, copied, at + 1 - copied).append(nonce_);
    copied = at + 1;
  }
  return guarded.append(text, copied);
}

Json MarkerGuard::Guard(const Json& value) const {
  if (value.is_string()) return Guard(value.get_ref<const std::string&>());
  if (value.is_array()) {
    Json::array_t items;
    items.reserve(value.size());
    for (const Json& item : value) items.push_back(Guard(item));
    return Json(std::move(items));
  }
  if (!value.is_object()) return value;
  Json::object_t members;
  members.reserve(value.size());
  for (const auto& [key, member] : value.get_ref<const Json::object_t&>()) {
    members.emplace_back(Guard(key), Guard(member));
  }
  return Json(std::move(members));
}

std::string MarkerGuard::Unguard(std::string_view rendered,
                                 std::vector<size_t>& guarded_bytes) const {
  std::string text;
  text.reserve(rendered.size());
  for (size_t at = 0; (at = rendered.find(nonce_)) != std::string_view::npos;) {
    text += rendered.substr(0, at);
    if (!text.empty()) guarded_bytes.push_back(text.size() - 1);
    rendered.remove_prefix(at + nonce_.size());
  }
  return text.append(rendered);
}

std::string MarkerGuard::Unguard(std::string_view rendered) const {
  std::vector<size_t> ignored;
  return Unguard(rendered, ignored);
}

absl::StatusOr<std::vector<TokenId>> MarkerGuard::Encode(std::string_view rendered) const {
  std::vector<size_t> guarded_bytes;
  const std::string text = Unguard(rendered, guarded_bytes);
  return tokenizer_.Encode(text, {.plain_bytes = guarded_bytes});
}

}  // namespace yoke
