#include "coordinator/chat/argument_writer.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "coordinator/chat/cursor.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// A longer value is no number or constant, so its first character tells its type.
constexpr size_t kMaxScalarBytes = 64;

std::string Quote(std::string_view text) {
  std::string json = "\"";
  AppendEscaped(text, json);
  return json + '"';
}

bool Takes(const JsonTypes& types, std::string_view type) {
  return types.empty() || types.contains(type);
}

Json Parse(const std::string& json) { return ParseJsonValue(json, "the value").value_or(Json()); }

// `json` is compact and valid.
bool Allows(const JsonTypes& types, const std::string& json) {
  if (json.starts_with('{')) return Takes(types, "object");
  if (json.starts_with('[')) return Takes(types, "array");
  const Json value = Parse(json);
  const bool whole = value.is_number() && value.get<double>() == std::floor(value.get<double>());
  return Takes(types, value.type_name()) || (whole && types.contains("integer"));
}

// As a number, 1e3 or 3.10 would not reach the tool as it was written.
bool IsBetterAsString(const JsonTypes& types, const std::string& json) {
  if (!types.contains("string") || json.size() > kMaxScalarBytes) return false;
  const Json value = Parse(json);
  return value.is_number_float() && (DumpJson(value) != json || !types.contains("number"));
}

// Models miscount the brackets that close a long value.
bool IsSpare(std::string_view text) {
  return text.find_first_not_of("}] \t\r\n") == std::string_view::npos;
}

std::string FromBareText(const std::string& text, const JsonTypes& types) {
  std::optional<std::string> json = MendJson(text);
  if (const size_t last = text.find_last_not_of(kSpaces);
      !json && !Takes(types, "string") && last != std::string::npos && IsSpare(text.substr(last))) {
    json = MendJson(text.substr(0, last));
  }
  const bool is_literal =
      json && !json->starts_with('"') && Allows(types, *json) && !IsBetterAsString(types, *json);
  return is_literal ? *json : Quote(text);
}

std::string TypedValue(const std::string& text, ValueForm form, const JsonTypes& types) {
  if (form == ValueForm::kBare) return FromBareText(text, types);
  std::string json = form == ValueForm::kJson ? MendJson(text).value_or(Quote(text)) : Quote(text);
  if (Allows(types, json)) return json;
  if (json.starts_with('"')) return FromBareText(Parse(json).get<std::string>(), types);
  return types.contains("string") && json != "null" ? Quote(text) : json;
}

}  // namespace

void ArgumentWriter::Begin(const std::string& name, ValueForm form) {
  KeepWrapper();
  const bool may_wrap = name == "arguments" || name == "input" || name == "parameters";
  if (may_wrap && empty() && !schema_.Names(name)) {
    wrapper_ = {name};
  } else {
    WriteName(name);
  }
  names_.insert(name);
  form_ = form;
  types_ = schema_.TypesOf(name);
  mode_ = Mode::kHeld;
  first_byte_ = 0;
  mender_ = {};
}

void ArgumentWriter::Append(std::string_view text) {
  if (is_broken_) return;
  if (mode_ != Mode::kHeld) return PassOn(text);
  held_ += text;
  if (const std::string_view solid = WithoutFirstSpaces(text); first_byte_ == 0 && !solid.empty()) {
    first_byte_ = solid.front();
  }
  mode_ = ChooseMode();
  if (mode_ == Mode::kString) json_ += '"';
  if (mode_ != Mode::kHeld) PassOn(std::exchange(held_, {}));
}

void ArgumentWriter::End() {
  if (is_broken_) return;
  if (mode_ == Mode::kString) json_ += '"';
  if (mode_ == Mode::kJson) is_broken_ = mender_.Finish(json_) != Progress::kComplete;
  if (mode_ != Mode::kHeld) return;
  (wrapper_ ? wrapper_->json : json_) += TypedValue(std::exchange(held_, {}), form_, types_);
}

void ArgumentWriter::AddAll(const Json& object) {
  for (const auto& [name, value] : object.items()) {
    Begin(name, ValueForm::kJson);
    Append(DumpJson(value));
    End();
  }
}

void ArgumentWriter::Close() {
  Unwrap();
  KeepWrapper();
  if (!is_broken_) json_ += is_open_ ? "}" : "{}";
}

ArgumentWriter::Mode ArgumentWriter::ChooseMode() const {
  if (wrapper_ || first_byte_ == 0) return Mode::kHeld;
  const bool takes_string = Takes(types_, "string");
  if (takes_string) {
    if (form_ == ValueForm::kString) return Mode::kString;
    if (form_ == ValueForm::kBare && types_.size() == 1) return Mode::kString;
    if (form_ == ValueForm::kJson && first_byte_ == '"') return Mode::kJson;
  }
  if (held_.size() <= kMaxScalarBytes) return Mode::kHeld;
  const bool may_be_text = takes_string && form_ == ValueForm::kBare;
  if ((first_byte_ == '{' && Takes(types_, "object")) ||
      (first_byte_ == '[' && Takes(types_, "array"))) {
    return may_be_text ? Mode::kHeld : Mode::kJson;
  }
  return may_be_text ? Mode::kString : Mode::kHeld;
}

void ArgumentWriter::PassOn(std::string_view text) {
  if (mode_ == Mode::kString) return AppendEscaped(text, json_);
  is_broken_ = mender_.Push(text, json_) == Progress::kBroken || !IsSpare(text);
}

void ArgumentWriter::WriteName(const std::string& name) {
  if (!is_broken_) json_ += (std::exchange(is_open_, true) ? "," : "{") + Quote(name) + ":";
}

void ArgumentWriter::KeepWrapper() {
  if (!wrapper_) return;
  WriteName(wrapper_->name);
  json_ += wrapper_->json;
  wrapper_.reset();
}

void ArgumentWriter::Unwrap() {
  if (!wrapper_) return;
  const Json value = Parse(wrapper_->json);
  // A tool that names no arguments may really take one of this name.
  if (!value.is_object() || (!schema_.NamesAny() && !value.empty())) return;
  wrapper_.reset();
  AddAll(value);
}

}  // namespace yoke
