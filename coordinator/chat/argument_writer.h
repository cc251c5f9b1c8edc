// Writes a call's arguments as one JSON object, while the model is still writing them.
#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "coordinator/chat/json_mender.h"
#include "coordinator/chat/toolbox.h"

namespace yoke {

// How the model wrote a value.
enum class ValueForm : uint8_t {
  kJson,    // As JSON, or else it meant a string.
  kString,  // As a string without quotes.
  kBare,    // As either, and only the schema can tell which.
};

// Gives each value a type that its schema allows, if it can be read as one. Otherwise it stays as
// it was written, for the client to refuse. A value is passed on as it comes once its type is sure.
// What is written does not depend on how a value is divided into pieces, and it is not valid JSON
// before Close.
class ArgumentWriter {
 public:
  explicit ArgumentWriter(ToolSchema schema) : schema_(std::move(schema)) {}

  // One argument: Begin, any number of Appends, and End.
  void Begin(const std::string& name, ValueForm form);
  void Append(std::string_view text);
  void End();
  // Each member of `object` as an argument.
  void AddAll(const nlohmann::ordered_json& object);
  void Close();

  // The JSON that has been settled since the last call.
  std::string Take() { return std::exchange(json_, {}); }
  // Whether a value that was being passed on turned out to be no JSON. Nothing more is written.
  bool is_broken() const { return is_broken_; }

  const ToolSchema& schema() const { return schema_; }
  bool Has(const std::string& name) const { return names_.contains(name); }
  bool empty() const { return names_.empty(); }

 private:
  enum class Mode : uint8_t { kHeld, kString, kJson };

  // A first argument that may turn out to be a needless wrapper around all of them.
  struct Wrapper {
    std::string name, json;
  };

  Mode ChooseMode() const;
  void PassOn(std::string_view text);
  void WriteName(const std::string& name);
  void KeepWrapper();
  void Unwrap();

  ToolSchema schema_;
  std::set<std::string> names_;
  std::optional<Wrapper> wrapper_;
  std::string json_;
  bool is_open_ = false;
  bool is_broken_ = false;

  // Of the current value.
  ValueForm form_ = ValueForm::kBare;
  JsonTypes types_;
  Mode mode_ = Mode::kHeld;
  std::string held_;
  char first_byte_ = 0;  // Of `held_`, after any white space.
  JsonMender mender_;
};

}  // namespace yoke
