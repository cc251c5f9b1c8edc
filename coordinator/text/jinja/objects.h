// The objects that the evaluator makes.
#pragma once

#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// What `namespace()` returns: the one value that can change.
class Namespace : public Object {
 public:
  std::string_view type_name() const override { return "namespace"; }
  Value Attribute(std::string_view name) override;

  void Set(std::string_view name, Value value);
  void Clear() { entries_.clear(); }

 private:
  Entries entries_;
};

// The `loop` variable of one iteration.
class LoopState : public Object {
 public:
  LoopState(Value list, size_t index) : list_(std::move(list)), index_(index) {}

  std::string_view type_name() const override { return "loop"; }
  Value Attribute(std::string_view name) override;
  int nesting() const override { return list_.nesting() + 1; }

 private:
  Value list_;
  size_t index_;
};

}  // namespace yoke::jinja
