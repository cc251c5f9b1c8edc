// The tools that a request offers, and what their schemas say about the types of arguments.
#pragma once

#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>

namespace yoke {

// JSON Schema's names. Empty if the schema names none.
using JsonTypes = std::set<std::string, std::less<>>;

// The schema of one tool's arguments. Cheap to copy.
class ToolSchema {
 public:
  // Says nothing, as for a tool that is not on offer.
  ToolSchema();
  explicit ToolSchema(std::shared_ptr<const nlohmann::ordered_json> schema);

  bool Names(const std::string& argument) const;
  bool NamesAny() const;
  JsonTypes TypesOf(const std::string& argument) const;

 private:
  std::shared_ptr<const nlohmann::ordered_json> schema_;
};

// Immutable and cheap to copy.
class Toolbox {
 public:
  Toolbox() = default;
  // `tools` is as templates get it: [{"function": {"name": ..., "parameters": SCHEMA}}, ...].
  explicit Toolbox(nlohmann::ordered_json tools);

  bool empty() const { return tools_ == nullptr; }
  std::optional<ToolSchema> Find(const std::string& tool) const;

 private:
  std::shared_ptr<const nlohmann::ordered_json> tools_;
};

}  // namespace yoke
