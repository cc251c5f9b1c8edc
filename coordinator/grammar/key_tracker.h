// Keeps the keys of a JSON object from repeating, where a grammar would need a rule for each
// subset.
#pragma once

#include <bitset>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/functional/function_ref.h"

namespace yoke {

class KeyTracker {
 public:
  using Bytes = std::bitset<256>;

  // `keys` are all that the grammar lists, without quotes and sorted, and must outlive this. With
  // none, it does nothing.
  explicit KeyTracker(const std::vector<std::string>& keys) : keys_(&keys) {}

  void Reset() { *this = KeyTracker(*keys_); }
  void Push(std::string_view json);

  // Whether the text is before or in a key, and its object has a listed one already. The other
  // questions are only for then.
  bool MayRepeat() const { return awaits_key_ && !open_.back().keys.empty(); }
  // LeadsOnlyToRepeats() is false for a text that starts with any other byte.
  Bytes FirstBytesOfRepeats() const;
  // `takes` says whether the grammar allows a text next.
  bool LeadsOnlyToRepeats(std::string_view text,
                          absl::FunctionRef<bool(const std::string&)> takes) const;

 private:
  struct Container {
    bool is_object = false;
    std::set<std::string_view> keys;
  };

  void PushInString(char byte);

  const std::vector<std::string>* keys_;
  std::vector<Container> open_;
  bool awaits_key_ = false;  // Until its closing quote.
  bool is_in_string_ = false;
  bool is_escaped_ = false;
  std::string key_;  // So far.
};

}  // namespace yoke
