// A set of byte strings, as a graph in which a path spells a string. Library: yoke_grammar.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace yoke {

// A graph is built from its end: each method is given the state that follows, and returns the one
// in front of it. A rule is a part that ends in kReturn, and so can be used from many places.
class Grammar {
 public:
  using State = int32_t;

  static constexpr State kNever = 0;   // No string goes on from here.
  static constexpr State kReturn = 1;  // Outside any rule, the string may end here.

  struct Node {
    enum class Kind : uint8_t { kByte, kEither, kCall, kReturn };

    Kind kind = Kind::kEither;
    uint8_t low = 0, high = 0;
    State next = kNever;
    State other = kNever;  // The second choice, or the rule.
  };

  State Byte(int low, int high, State next);
  State Text(std::string_view text, State next);
  State AnyOf(std::vector<std::string> texts, State next);
  State Either(const std::vector<State>& choices);
  State Call(State rule, State next);
  State Repeat(State rule, int64_t least, std::optional<int64_t> most, State next);

  // Any bytes up to and including the first `tag`. Until then, `otherwise` may follow instead.
  State Until(std::string_view tag, State next, State otherwise = kNever);

  // A state to refer to before it is defined.
  State Declare() { return Add({}); }
  void Define(State declared, State meaning) { nodes_[declared].next = meaning; }

  // Once this holds, the graph has stopped growing and is of no use.
  bool is_too_large() const { return nodes_.size() > kMostNodes; }

  const Node& operator[](State state) const { return nodes_[state]; }

 private:
  static constexpr size_t kMostNodes = 1 << 20;

  State Add(Node node);
  State Branches(const std::string* first, const std::string* last, size_t offset, State next);

  std::vector<Node> nodes_ = {{}, {Node::Kind::kReturn}};
};

}  // namespace yoke
