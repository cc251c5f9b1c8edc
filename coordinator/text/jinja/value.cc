#include "coordinator/text/jinja/value.h"

#include <algorithm>

namespace yoke::jinja {
namespace {

// What a string or container costs beyond its contents, with its place in a list being built.
constexpr size_t kOverheadBytes = 128;

int OneDeeper(int nesting) {
  if (nesting >= kMaxNesting) {
    Fail({"a value is nested more than ", std::to_string(kMaxNesting), " levels deep"});
  }
  return nesting + 1;
}

class FunctionObject : public Object {
 public:
  FunctionObject(std::function<Value(const Arguments&)> body, int nesting)
      : body_(std::move(body)), nesting_(nesting) {}

  std::string_view type_name() const override { return "function"; }
  Value Call(const Arguments& arguments) override { return body_(arguments); }
  bool callable() const override { return true; }
  int nesting() const override { return nesting_; }

 private:
  std::function<Value(const Arguments&)> body_;
  int nesting_;
};

}  // namespace

struct Value::Text {
  Text(std::string contents, bool is_markup)
      : charge(kOverheadBytes + contents.size()), text(std::move(contents)), markup(is_markup) {}

  Charge charge;
  std::string text;
  bool markup;
};

struct Value::Sequence {
  Sequence(Items contents, ListKind list_kind)
      : charge(kOverheadBytes + contents.size() * sizeof(Value)),
        items(std::move(contents)),
        kind(list_kind) {
    Budget::Spend(items.size());
    for (const Value& item : items) nesting = std::max(nesting, OneDeeper(item.nesting()));
  }

  Charge charge;
  Items items;
  ListKind kind;
  int nesting = 1;
};

struct Value::Mapping {
  explicit Mapping(Entries contents)
      : charge(kOverheadBytes + contents.size() * 2 * sizeof(Value)), entries(std::move(contents)) {
    Budget::Spend(entries.size());
    for (const auto& [key, value] : entries) {
      nesting = std::max(nesting, OneDeeper(std::max(key.nesting(), value.nesting())));
    }
  }

  Charge charge;
  Entries entries;
  int nesting = 1;
};

Value Value::Undefined(std::string_view name) { return Value(name); }
Value Value::None() { return Value(std::monostate()); }
Value Value::Boolean(bool value) { return Value(value); }
Value Value::Integer(int64_t value) { return Value(value); }
Value Value::Float(double value) { return Value(value); }

Value Value::String(std::string text) {
  return Value(std::make_shared<const Text>(std::move(text), false));
}

Value Value::Markup(std::string text) {
  return Value(std::make_shared<const Text>(std::move(text), true));
}

Value Value::List(Items items, ListKind kind) {
  return Value(std::make_shared<const Sequence>(std::move(items), kind));
}

Value Value::Dict(Entries entries) {
  return Value(std::make_shared<const Mapping>(std::move(entries)));
}

Value Value::Of(std::shared_ptr<Object> object) { return Value(std::move(object)); }

Value Value::Function(std::function<Value(const Arguments&)> body, int nesting) {
  return Of(std::make_shared<FunctionObject>(std::move(body), OneDeeper(nesting)));
}

bool Value::is_markup() const {
  return is_string() && std::get<std::shared_ptr<const Text>>(data_)->markup;
}

bool Value::truth() const {
  if (is_number()) return number() != 0;
  if (is_string()) return !string().empty();
  if (is_list()) return !items().empty() || list_kind() == ListKind::kGenerator;
  if (is_dict()) return !entries().empty();
  return is_object();
}

int64_t Value::integer() const {
  if (type() == Type::kBoolean) return std::get<bool>(data_) ? 1 : 0;
  if (type() != Type::kInteger) Reject("an integer");
  return std::get<int64_t>(data_);
}

double Value::number() const {
  if (!is_number()) Reject("a number");
  return is_integral() ? static_cast<double>(integer()) : std::get<double>(data_);
}

const std::string& Value::string() const {
  if (!is_string()) Reject("a string");
  return std::get<std::shared_ptr<const Text>>(data_)->text;
}

const Items& Value::items() const {
  if (!is_list()) Reject("a list");
  return std::get<std::shared_ptr<const Sequence>>(data_)->items;
}

ListKind Value::list_kind() const {
  if (!is_list()) Reject("a list");
  return std::get<std::shared_ptr<const Sequence>>(data_)->kind;
}

const Entries& Value::entries() const {
  if (!is_dict()) Reject("a mapping");
  return std::get<std::shared_ptr<const Mapping>>(data_)->entries;
}

Object& Value::object() const {
  if (!is_object()) Reject("a function");
  return *std::get<std::shared_ptr<Object>>(data_);
}

int Value::nesting() const {
  if (is_list()) return std::get<std::shared_ptr<const Sequence>>(data_)->nesting;
  if (is_dict()) return std::get<std::shared_ptr<const Mapping>>(data_)->nesting;
  return is_object() ? object().nesting() : 0;
}

std::string_view Value::type_name() const {
  static constexpr std::string_view kNames[] = {"undefined", "none", "bool", "int",
                                                "float",     "str",  "list", "dict"};
  return is_object() ? object().type_name() : kNames[data_.index()];
}

bool Value::IsSame(const Value& other) const { return !is_undefined() && data_ == other.data_; }

void Value::Reject(std::string_view expected) const {
  if (!is_undefined()) Fail({expected, " is needed, not ", type_name()});
  const std::string_view name = std::get<std::string_view>(data_);
  if (name.empty()) Fail({expected, " is needed, but the value is undefined"});
  Fail({"'", name, "' is undefined"});
}

Value Object::Call(const Arguments& /*arguments*/) { Fail({type_name(), " cannot be called"}); }

const Value* Arguments::Find(size_t position, std::string_view name) const {
  if (position < positional.size()) return &positional[position];
  Budget::Spend(named.size());
  for (const auto& [key, value] : named) {
    if (key.string() == name) return &value;
  }
  return nullptr;
}

Value Arguments::Get(size_t position, std::string_view name, const Value& fallback) const {
  const Value* value = Find(position, name);
  return value != nullptr ? *value : fallback;
}

const Value& Arguments::Need(size_t position, std::string_view name) const {
  const Value* value = Find(position, name);
  if (value == nullptr) Fail({"the argument '", name, "' is missing"});
  return *value;
}

Arguments Arguments::After(size_t count) const {
  const auto skipped = static_cast<ptrdiff_t>(std::min(count, positional.size()));
  return {Items(positional.begin() + skipped, positional.end()), named};
}

}  // namespace yoke::jinja
