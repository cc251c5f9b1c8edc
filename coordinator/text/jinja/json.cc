#include "coordinator/text/jinja/json.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "coordinator/text/jinja/operators.h"
#include "coordinator/text/jinja/printing.h"
#include "coordinator/text/utf8.h"

namespace yoke::jinja {
namespace {

using Json = nlohmann::ordered_json;

class JsonWriter {
 public:
  explicit JsonWriter(const JsonStyle& style) : style_(style) {}

  void Write(const Value& value) {
    if (value.is_string()) {
      WriteString(value.string());
    } else if (value.is_list()) {
      if (value.list_kind() == ListKind::kGenerator) Fail({"JSON cannot hold a generator"});
      WriteEach(value.items(), "[", "]", [this](const Value& item) { Write(item); });
    } else if (value.is_dict()) {
      WriteDict(value.entries());
    } else {
      out_ << Scalar(value);
    }
  }

  std::string Take() { return out_.Take(); }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is_none()) return "null";
    if (!value.is_number()) value.Reject("a value that JSON can hold");
    if (value.type() == Value::Type::kBoolean) return value.truth() ? "true" : "false";
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() < 0 ? "-Infinity" : "Infinity";
    return Repr(value);
  }

  void WriteEscape(char32_t code) {
    static constexpr std::u32string_view kNamed = U"\"\\\b\f\n\r\t";
    static constexpr std::string_view kNames = "\"\\bfnrt";
    if (const size_t index = kNamed.find(code); index != std::string_view::npos) {
      out_ << "\\" << kNames.substr(index, 1);
    } else if (code >= 0x10000) {
      WriteEscape(0xD800 + ((code - 0x10000) >> 10));
      WriteEscape(0xDC00 + (code & 0x3FF));
    } else {
      char escape[16];
      std::snprintf(escape, sizeof(escape), "\\u%04x", static_cast<unsigned>(code));
      out_ << escape;
    }
  }

  void WriteString(std::string_view text) {
    Budget::SpendOnText(text.size());
    const auto plain = [this](char32_t code) {
      return code >= 0x20 && code != '"' && code != '\\' && (code < 0x7F || !style_.ensure_ascii);
    };
    out_ << "\"";
    while (true) {
      const std::string_view rest = TrimStart(text, plain);
      out_ << text.substr(0, text.size() - rest.size());
      if (rest.empty()) break;
      const Utf8Character next = FirstCharacter(rest);
      WriteEscape(next.code);
      text = rest.substr(next.size);
    }
    out_ << "\"";
  }

  void WriteDict(Entries entries) {
    if (style_.sort_keys) {
      std::ranges::stable_sort(entries, IsLess, &Entries::value_type::first);
    }
    WriteEach(entries, "{", "}", [this](const auto& entry) {
      WriteString(entry.first.is_string() ? entry.first.string() : Scalar(entry.first));
      out_ << style_.key_separator;
      Write(entry.second);
    });
  }

  template <typename Members, typename Writer>
  void WriteEach(const Members& members, std::string_view open, std::string_view close,
                 const Writer& write) {
    out_ << open;
    ++level_;
    for (const auto& member : members) {
      if (&member != &members.front()) out_ << style_.item_separator;
      BreakLine();
      write(member);
    }
    --level_;
    if (!members.empty()) BreakLine();
    out_ << close;
  }

  void BreakLine() {
    if (style_.indent) (out_ << "\n").Repeat(*style_.indent, level_);
  }

  const JsonStyle& style_;
  TextBuilder out_;
  int level_ = 0;
};

Value ValidString(const std::string& text) { return Value::String(ToValidUtf8(text)); }

}  // namespace

std::string WriteJson(const Value& value, const JsonStyle& style) {
  JsonWriter writer(style);
  writer.Write(value);
  return writer.Take();
}

Value ParseJson(std::string_view text) {
  Budget::Spend(text.size());
  Charge tree;
  size_t keys = 0;
  const auto pay = [&](int depth, Json::parse_event_t event, const Json&) {
    if (depth > kMaxNesting) Fail({"the JSON is nested too deeply"});
    // An ordered object is searched from its start for each new key.
    if (event == Json::parse_event_t::key) Budget::Spend(++keys / 8);
    tree.Add(4, sizeof(Json));
    return true;
  };
  const Json json = Json::parse(text, pay, /*allow_exceptions=*/false);
  if (json.is_discarded()) Fail({"this is not JSON: ", text.substr(0, 80)});
  return FromJson(json);
}

Value FromJson(const Json& json) {
  const Descent descent;
  if (json.is_boolean()) return Value::Boolean(json.get<bool>());
  if (json.is_string()) return ValidString(json.get_ref<const std::string&>());
  if (json.is_number()) {
    const bool huge = json.is_number_unsigned() && json.get<uint64_t>() > INT64_MAX;
    if (json.is_number_float() || huge) return Value::Float(json.get<double>());
    return Value::Integer(json.get<int64_t>());
  }
  if (json.is_array()) {
    Items items;
    for (const Json& item : json) items.push_back(FromJson(item));
    return Value::List(std::move(items));
  }
  if (json.is_object()) {
    Entries entries;
    for (const auto& [key, value] : json.get_ref<const Json::object_t&>()) {
      entries.emplace_back(ValidString(key), FromJson(value));
    }
    return Value::Dict(std::move(entries));
  }
  return Value::None();
}

}  // namespace yoke::jinja
