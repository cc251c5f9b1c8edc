#include "coordinator/grammar/key_tracker.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

// The keys of other objects have to be tried too. After this many, a text is taken to be of use.
constexpr int kMaxTries = 256;

}  // namespace

void KeyTracker::Push(std::string_view json) {
  if (keys_->empty()) return;
  for (const char byte : json) {
    if (is_in_string_) {
      PushInString(byte);
    } else if (byte == '"') {
      is_in_string_ = true;
    } else if (byte == '{' || byte == '[') {
      awaits_key_ = open_.emplace_back(Container{byte == '{'}).is_object;
    } else if ((byte == '}' || byte == ']') && !open_.empty()) {
      open_.pop_back();
      awaits_key_ = false;
    } else if (byte == ',' && !open_.empty()) {
      awaits_key_ = open_.back().is_object;
    }
  }
}

void KeyTracker::PushInString(char byte) {
  is_in_string_ = byte != '"' || is_escaped_;
  is_escaped_ = byte == '\\' && !is_escaped_;
  if (!awaits_key_) return;
  if (is_in_string_) return key_.push_back(byte);
  const auto listed = std::ranges::lower_bound(*keys_, key_);
  if (listed != keys_->end() && *listed == key_) open_.back().keys.insert(*listed);
  key_.clear();
  awaits_key_ = false;
}

KeyTracker::Bytes KeyTracker::FirstBytesOfRepeats() const {
  Bytes bytes;
  if (!is_in_string_) return bytes.set('"').set(' ');
  for (const std::string_view key : open_.back().keys) {
    if (!key.starts_with(key_)) continue;
    bytes.set(static_cast<uint8_t>(key.size() > key_.size() ? key[key_.size()] : '"'));
  }
  return bytes;
}

bool KeyTracker::LeadsOnlyToRepeats(std::string_view text,
                                    absl::FunctionRef<bool(const std::string&)> takes) const {
  const size_t quote = text.find('"');
  if (!is_in_string_ && (quote == std::string_view::npos || quote + 1 == text.size())) return false;
  const std::string start = key_ + std::string(is_in_string_ ? text : text.substr(quote + 1));
  const std::set<std::string_view>& written = open_.back().keys;
  if (const size_t end = start.find('"'); end != std::string::npos) {
    return written.contains(std::string_view(start).substr(0, end));
  }
  const auto repeat = written.lower_bound(start);
  if (repeat == written.end() || !repeat->starts_with(start)) return false;
  int tries = 0;
  for (auto key = std::ranges::lower_bound(*keys_, start);
       key != keys_->end() && key->starts_with(start); ++key) {
    if (written.contains(*key)) continue;
    if (++tries > kMaxTries || takes(std::string(text) + key->substr(start.size()) + '"')) {
      return false;
    }
  }
  return !takes(std::string(text) + "~");  // As an unlisted key.
}

}  // namespace yoke
