#include "coordinator/grammar/grammar.h"

#include <algorithm>
#include <ranges>

namespace yoke {
namespace {

using State = Grammar::State;
using Kind = Grammar::Node::Kind;

// The length of the longest start of `tag` that `text` ends with.
size_t Overlap(std::string_view text, std::string_view tag) {
  size_t size = std::min(text.size(), tag.size());
  while (!text.ends_with(tag.substr(0, size))) --size;
  return size;
}

}  // namespace

State Grammar::Add(Node node) {
  if (!is_too_large()) nodes_.push_back(node);
  return static_cast<State>(nodes_.size() - 1);
}

State Grammar::Byte(int low, int high, State next) {
  if (low > high || next == kNever) return kNever;
  return Add({Kind::kByte, static_cast<uint8_t>(low), static_cast<uint8_t>(high), next});
}

State Grammar::Text(std::string_view text, State next) {
  for (const uint8_t byte : std::views::reverse(text)) next = Byte(byte, byte, next);
  return next;
}

State Grammar::AnyOf(std::vector<std::string> texts, State next) {
  std::ranges::sort(texts);
  return texts.empty() ? kNever : Branches(texts.data(), &texts.back(), 0, next);
}

// Texts share their common starts, so that a long list costs the matcher no more than a short one.
State Grammar::Branches(const std::string* first, const std::string* last, size_t offset,
                        State next) {
  const std::string_view rest = std::string_view(*first).substr(offset);
  const size_t common =
      std::ranges::mismatch(rest, std::string_view(*last).substr(offset)).in1 - rest.begin();
  offset += common;
  std::vector<State> choices;
  while (first <= last) {
    const std::string* end = first + 1;
    if (first->size() == offset) {
      choices.push_back(next);
    } else {
      while (end <= last && (*end)[offset] == (*first)[offset]) ++end;
      choices.push_back(Branches(first, end - 1, offset, next));
    }
    first = end;
  }
  return Text(rest.substr(0, common), Either(choices));
}

State Grammar::Either(const std::vector<State>& choices) {
  State all = kNever;
  for (const State choice : choices) {
    if (choice != kNever) all = all == kNever ? choice : Add({.next = choice, .other = all});
  }
  return all;
}

State Grammar::Call(State rule, State next) {
  if (rule == kNever || next == kNever) return kNever;
  return Add({.kind = Kind::kCall, .next = next, .other = rule});
}

State Grammar::Repeat(State rule, int64_t least, std::optional<int64_t> most, State next) {
  if (most && *most < least) return kNever;
  State state = next;
  if (most) {
    for (int64_t i = least; i < *most && rule != kNever && next != kNever && !is_too_large(); ++i) {
      state = Either({Call(rule, state), next});
    }
  } else {
    state = Declare();
    Define(state, Either({Call(rule, state), next}));
  }
  for (int64_t i = 0; i < least && state != kNever && !is_too_large(); ++i) {
    state = Call(rule, state);
  }
  return state;
}

State Grammar::Until(std::string_view tag, State next, State otherwise) {
  std::vector<State> after(tag.size());  // That many bytes of the tag.
  std::ranges::generate(after, [this] { return Declare(); });
  after.push_back(next);
  std::vector<uint8_t> bytes(tag.begin(), tag.end());
  std::ranges::sort(bytes);
  bytes.erase(std::ranges::unique(bytes).begin(), bytes.end());
  for (size_t size = 0; size < tag.size(); ++size) {
    std::vector<State> choices = {otherwise};
    int low = 0;
    for (const uint8_t byte : bytes) {
      const std::string seen = std::string(tag.substr(0, size)) + static_cast<char>(byte);
      if (const size_t overlap = Overlap(seen, tag); overlap > 0) {
        choices.push_back(Byte(low, byte - 1, after[0]));
        choices.push_back(Byte(byte, byte, after[overlap]));
        low = byte + 1;
      }
    }
    choices.push_back(Byte(low, UINT8_MAX, after[0]));
    Define(after[size], Either(choices));
  }
  return after[0];
}

}  // namespace yoke
