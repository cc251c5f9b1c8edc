// The grammar of the values that a JSON Schema allows.
#pragma once

#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string_view>
#include <vector>

#include "common/status.h"
#include "coordinator/chat/call_layout.h"
#include "coordinator/grammar/json_syntax.h"

namespace yoke {

// Every string of the grammar is valid, but not the reverse: an object has its properties in the
// schema's order, and others only if the schema lists none. A failure's message goes after the
// schema's name.
class SchemaGrammar {
 public:
  using Json = nlohmann::ordered_json;
  using State = Grammar::State;

  // `root` must outlive this.
  SchemaGrammar(const Json& root, Grammar& grammar, JsonSyntax& syntax)
      : root_(root), grammar_(grammar), syntax_(syntax) {}

  absl::StatusOr<State> JsonValue(State next) &&;
  // Only the objects among those, as JSON if `tags` is null.
  absl::StatusOr<State> Arguments(const ArgumentTags* tags, State next) &&;

 private:
  struct Property {
    std::string name;
    const Json* schema;
    bool is_required;
  };
  using Rule = std::pair<const Json*, const ArgumentTags*>;

  // With `tags`, these include what stands around an argument's value.
  State Value(const Json& schema, const ArgumentTags* tags, State next);
  State Shared(const Json& schema, const ArgumentTags* tags, State next);
  State Constants(const Json& schema, const ArgumentTags* tags, State next);
  State String(const Json& schema, const ArgumentTags* tags, State next);

  State NonString(const Json& schema, const std::string& type, State next);
  State Number(const Json& schema, bool is_whole, State next);
  State Array(const Json& schema, State next);
  State Object(const Json& schema, State next);
  State Properties(const Json& schema, const ArgumentTags* tags, State next);
  static std::vector<Property> PropertiesOf(const Json& schema);

  State Fail(const absl::Status& failure);
  absl::StatusOr<State> Finish(State start);

  const Json& root_;
  Grammar& grammar_;
  JsonSyntax& syntax_;
  std::map<Rule, State> rules_;
  std::vector<Rule> undefined_;
  std::map<std::string, const Json*> references_;
  absl::Status failure_;
};

}  // namespace yoke
