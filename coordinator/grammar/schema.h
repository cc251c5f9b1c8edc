// A JSON Schema, read into a graph that hides the differences between its drafts and OpenAPI.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "coordinator/grammar/pattern.h"

namespace yoke {

// The bits of a set of types. The type "number" is kInteger | kFraction.
enum JsonType : uint8_t {
  kNull = 1,
  kBoolean = 2,
  kInteger = 4,
  kFraction = 8,
  kString = 16,
  kArray = 32,
  kObject = 64,
  kAnyType = 127,
};

JsonType TypeOf(const nlohmann::ordered_json& value);

// Of characters, items or properties.
struct CountRange {
  static constexpr int64_t kUnbounded = INT64_MAX;

  auto operator<=>(const CountRange&) const = default;
  void Intersect(CountRange other);

  int64_t min = 0;
  int64_t max = kUnbounded;
};

struct NumberBound {
  long double value = 0;  // Holds every double and every 64-bit integer exactly.
  bool is_exclusive = false;
};

struct NumberRange {
  void Intersect(const NumberRange& other);
  bool Contains(long double value) const;

  std::optional<NumberBound> low, high;
};

// A value that takes no memory while it has its default. A document may have tens of thousands of
// subschemas, and most use the keywords of one type or none.
template <typename T>
class Sparse {
 public:
  const T* operator->() const {
    static const T kDefault;
    return value_ != nullptr ? value_.get() : &kDefault;
  }

  T& Edit() {
    if (value_ == nullptr) value_ = std::make_unique<T>();
    return *value_;
  }

  size_t heap_bytes() const { return value_ != nullptr ? sizeof(T) : 0; }

 private:
  std::unique_ptr<T> value_;
};

// One subschema. A null pointer stands for an absent keyword.
struct Schema {
  using Json = nlohmann::ordered_json;
  using Property = std::pair<std::string_view, const Schema*>;

  struct NumberKeywords {
    NumberRange range;
    double multiple_of = 0;
  };

  struct StringKeywords {
    CountRange length;
    const Pattern *pattern = nullptr, *format = nullptr;
  };

  struct ArrayKeywords {
    CountRange item_count;
    std::vector<const Schema*> prefix_items;
    const Schema* items = nullptr;
    bool unique_items = false;
  };

  struct ObjectKeywords {
    // What `properties`, `patternProperties` and `additionalProperties` demand of this property.
    std::vector<const Schema*> SchemasOf(std::string_view name) const;

    CountRange property_count;
    std::vector<Property> properties;  // In the schema's order.
    std::vector<int> properties_by_name;
    bool has_properties = false;  // Even if the keyword lists none.
    std::vector<std::string_view> required;
    std::vector<std::pair<const Pattern*, const Schema*>> pattern_properties;
    const Schema *additional_properties = nullptr, *unevaluated_properties = nullptr;
    const Schema* property_names = nullptr;
  };

  // Keywords that the grammar ignores, and that most subschemas lack.
  struct Conditions {
    const Schema *negated = nullptr, *condition = nullptr, *then = nullptr, *otherwise = nullptr;
    const Schema *contains = nullptr, *unevaluated_items = nullptr;
    CountRange contains_count = {.min = 1};
    std::vector<Property> dependent_schemas;
    std::vector<std::pair<std::string_view, std::string_view>> dependent_required;
    bool is_spelt_dependencies = false;  // As both were before draft 2019-09.
  };

  int id = 0;              // Unique in its document, and the same each time that it is read.
  bool is_shared = false;  // Whether a $ref leads here.
  // Whether it says nothing to the grammar beyond its `all_of`.
  bool is_transparent = true;

  // No chain of these, or of `conditions` on the same value, leads back here. A $ref is one of
  // `all_of`, and so is each anyOf and oneOf, as a subschema that has nothing but `any_of`.
  std::vector<const Schema*> all_of, any_of;
  bool is_one_of = false;

  uint8_t types = kAnyType;
  std::optional<std::span<const Json>> constants;
  bool is_const = false;  // Rather than an enum.

  Sparse<NumberKeywords> number;
  Sparse<StringKeywords> string;
  Sparse<ArrayKeywords> array;
  Sparse<ObjectKeywords> object;
  std::unique_ptr<Conditions> conditions;
};

// Owns the subschemas that the root can reach.
class SchemaDocument {
 public:
  static constexpr size_t kMaxSubschemas = 65'536;

  // Takes time linear in `text`. Unknown keywords are annotations. Fails with InvalidArgument,
  // calling the schema `label`, if a known one has a senseless value or a $ref leads nowhere.
  static absl::StatusOr<std::shared_ptr<const SchemaDocument>> Read(std::string_view text,
                                                                    const std::string& label);

  const Schema& root() const { return schemas_.front(); }
  const std::string& label() const { return label_; }
  // An estimate.
  size_t size_bytes() const { return size_bytes_; }

 private:
  class Reader;

  std::string label_;
  std::shared_ptr<const nlohmann::ordered_json> json_;
  std::deque<Schema> schemas_;
  std::deque<Pattern> patterns_;
  size_t size_bytes_ = 0;
};

// The start of a client's name or pattern, in quotes, for a message.
std::string Excerpt(std::string_view text);

}  // namespace yoke
