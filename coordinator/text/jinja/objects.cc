#include "coordinator/text/jinja/objects.h"

#include "coordinator/text/jinja/operators.h"

namespace yoke::jinja {

Value Namespace::Attribute(std::string_view name) {
  const Value* value = FindEntry(entries_, name);
  return value != nullptr ? *value : Value();
}

void Namespace::Set(std::string_view name, Value value) {
  SetEntry(entries_, Value::String(name), std::move(value));
}

Value LoopState::Attribute(std::string_view name) {
  const Items& items = list_.items();
  const size_t left = items.size() - index_ - 1;
  if (name == "index") return Value::Count(index_ + 1);
  if (name == "index0") return Value::Count(index_);
  if (name == "first") return Value::Boolean(index_ == 0);
  if (name == "last") return Value::Boolean(left == 0);
  if (name == "length") return Value::Count(items.size());
  if (name == "revindex") return Value::Count(left + 1);
  if (name == "revindex0") return Value::Count(left);
  if (name == "previtem" && index_ > 0) return items[index_ - 1];
  if (name == "nextitem" && left > 0) return items[index_ + 1];
  if (name != "cycle") return {};
  return Value::Function([index = index_](const Arguments& arguments) {
    if (arguments.positional.empty()) Fail({"there is nothing to cycle through"});
    return arguments.positional[index % arguments.positional.size()];
  });
}

}  // namespace yoke::jinja
