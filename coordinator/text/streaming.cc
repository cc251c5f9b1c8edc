#include "coordinator/text/streaming.h"

#include <algorithm>
#include <utility>

#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

// The length of the character that `bytes` ends in the middle of, or 0.
size_t IncompleteSuffix(std::string_view bytes) {
  for (size_t size = 1; size <= std::min<size_t>(3, bytes.size()); ++size) {
    const Utf8Character last = FirstCharacter(bytes.substr(bytes.size() - size));
    if (last.state == Utf8Character::State::kIncomplete) return size;
  }
  return 0;
}

// Removes all but the last `kept` bytes, and returns them.
std::string TakeAllBut(size_t kept, std::string& text) {
  std::string taken = text.substr(0, text.size() - kept);
  text.erase(0, taken.size());
  return taken;
}

}  // namespace

std::string StreamDecoder::Push(TokenId id, bool spell_special) {
  if (spell_special || !tokenizer_.IsSpecial(id)) held_ += tokenizer_.Bytes(id);
  return ToValidUtf8(TakeAllBut(IncompleteSuffix(held_), held_));
}

std::string StreamDecoder::Finish() { return ToValidUtf8(std::exchange(held_, {})); }

StopMatcher::Stop::Stop(std::string stop) : text(std::move(stop)), fallback(text.size() + 1) {
  // Where to go on a mismatch is where the automaton gets to on the stop without its first byte.
  for (size_t size = 2; size <= text.size(); ++size) {
    Advance(text[size - 1]);
    fallback[size] = matched;
  }
  matched = 0;
}

void StopMatcher::Stop::Advance(char byte) {
  while (matched > 0 && text[matched] != byte) matched = fallback[matched];
  if (text[matched] == byte) ++matched;
}

StopMatcher::StopMatcher(const std::vector<std::string>& stops) {
  for (const std::string& stop : stops) {
    if (!stop.empty()) stops_.emplace_back(stop);
  }
  std::ranges::sort(stops_, std::greater(), [](const Stop& stop) { return stop.text.size(); });
}

std::string StopMatcher::Push(std::string_view text) {
  if (match_) return "";
  for (const char byte : text) {
    held_ += byte;
    for (Stop& stop : stops_) {
      stop.Advance(byte);
      if (stop.matched < stop.text.size()) continue;
      match_ = stop.text;
      held_.resize(held_.size() - stop.matched);
      return Finish();
    }
  }
  size_t undecided = 0;
  for (const Stop& stop : stops_) undecided = std::max(undecided, stop.matched);
  return TakeAllBut(undecided, held_);
}

std::string StopMatcher::Finish() {
  for (Stop& stop : stops_) stop.matched = 0;
  return std::exchange(held_, {});
}

}  // namespace yoke
