// The tools that a request offers, and what their schemas say about the types of arguments.
#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace yoke {

struct ToolCall {
  bool operator==(const ToolCall&) const = default;

  std::string name;
  std::string arguments;  // A JSON object.
};

// An argument as the model wrote it.
struct Argument {
  enum class Form : uint8_t {
    kJson,    // `text` is JSON, or else meant as a string.
    kString,  // `text` is a string, without quotes.
    kBare,    // `text` is either, and only the schema can tell which.
  };

  std::string name;
  std::string text;
  Form form;
};

// Immutable and cheap to copy.
class Toolbox {
 public:
  Toolbox();
  // `tools` is as templates get it: [{"function": {"name": ..., "parameters": SCHEMA}}, ...].
  explicit Toolbox(nlohmann::ordered_json tools);

  bool Has(const std::string& tool) const;

  // Gives each argument a type that its schema allows, if it can be read as one. Otherwise it stays
  // as it was written, for the client to refuse. `tool` need not be one of this box.
  ToolCall MakeCall(const std::string& tool, const std::vector<Argument>& arguments) const;

 private:
  std::shared_ptr<const nlohmann::ordered_json> tools_;
};

}  // namespace yoke
