// The values of a template, which behave as Python's do. As in Transformers' sandbox, all but
// namespaces are immutable, so copies share their contents.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "coordinator/text/jinja/budget.h"

namespace yoke::jinja {

class Value;
class Object;
struct Arguments;
using Items = std::vector<Value>;
using Entries = std::vector<std::pair<Value, Value>>;  // In insertion order, with distinct keys.

enum class ListKind : uint8_t {
  kList,
  kTuple,
  kGenerator,  // What filters such as `map` give. It is true even when empty.
};

// The accessors fail on a value of another type.
class Value {
 public:
  // In the order of the alternatives of `data_`.
  enum class Type : uint8_t {
    kUndefined,
    kNone,
    kBoolean,
    kInteger,
    kFloat,
    kString,
    kList,
    kDict,
    kObject,
  };

  // Undefined. This is not constexpr, because GCC 12 corrupts a variant that it copies while
  // folding constants.
  Value() : data_(std::string_view()) {}
  // `name` is for error messages, and must outlive the value.
  static Value Undefined(std::string_view name);
  static Value None();
  static Value Boolean(bool value);
  static Value Integer(int64_t value);
  static Value Count(size_t value) { return Integer(static_cast<int64_t>(value)); }
  static Value Float(double value);
  static Value String(std::string text);
  static Value String(std::string_view text) { return String(std::string(text)); }
  static Value String(const char* text) { return String(std::string(text)); }
  // A string marked `safe`: other strings are HTML-escaped when `+` joins them to it.
  static Value Markup(std::string text);
  static Value List(Items items, ListKind kind = ListKind::kList);
  static Value Tuple(Items items) { return List(std::move(items), ListKind::kTuple); }
  static Value Generator(Items items) { return List(std::move(items), ListKind::kGenerator); }
  static Value Dict(Entries entries);
  static Value Of(std::shared_ptr<Object> object);
  // `nesting` is that of the deepest value that `body` captures.
  static Value Function(std::function<Value(const Arguments&)> body, int nesting = 0);

  Type type() const { return static_cast<Type>(data_.index()); }
  bool is_undefined() const { return type() == Type::kUndefined; }
  bool is_none() const { return type() == Type::kNone; }
  bool is_absent() const { return is_undefined() || is_none(); }
  bool is_integral() const { return type() == Type::kBoolean || type() == Type::kInteger; }
  bool is_number() const { return is_integral() || type() == Type::kFloat; }
  bool is_string() const { return type() == Type::kString; }
  bool is_list() const { return type() == Type::kList; }
  bool is_dict() const { return type() == Type::kDict; }
  bool is_object() const { return type() == Type::kObject; }
  bool is_markup() const;

  bool truth() const;
  int64_t integer() const;
  double number() const;
  const std::string& string() const;
  const Items& items() const;
  ListKind list_kind() const;
  const Entries& entries() const;
  Object& object() const;

  int nesting() const;
  std::string_view type_name() const;
  // Python's `is`.
  bool IsSame(const Value& other) const;
  // Fails with "`expected` is needed", or else says which name is undefined.
  [[noreturn]] void Reject(std::string_view expected) const;

 private:
  struct Text;
  struct Sequence;
  struct Mapping;
  using Data = std::variant<std::string_view, std::monostate, bool, int64_t, double,
                            std::shared_ptr<const Text>, std::shared_ptr<const Sequence>,
                            std::shared_ptr<const Mapping>, std::shared_ptr<Object>>;

  explicit Value(Data data) : data_(std::move(data)) {}

  Data data_;
};

// A function, a namespace or a loop's state.
class Object {
 public:
  virtual ~Object() = default;

  virtual std::string_view type_name() const = 0;
  virtual Value Attribute(std::string_view /*name*/) { return {}; }
  virtual Value Call(const Arguments& arguments);
  virtual bool callable() const { return false; }
  virtual int nesting() const { return 0; }

 private:
  Charge charge_{128};
};

struct Arguments {
  // The argument given in that position or by that name, or else `fallback`.
  Value Get(size_t position, std::string_view name, const Value& fallback = {}) const;
  // The same, but fails if there is none.
  const Value& Need(size_t position, std::string_view name) const;
  const Value* Find(size_t position, std::string_view name) const;
  // The arguments without the first `count` positional ones.
  Arguments After(size_t count) const;

  Items positional;
  Entries named;
};

// The position of an argument that can only be given by name.
inline constexpr size_t kByName = SIZE_MAX;

}  // namespace yoke::jinja
