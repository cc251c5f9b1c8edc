#include "coordinator/chat/json_calls.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

std::optional<Json> ReadValue(Cursor& in) {
  JsonMender mender;
  std::string json;
  std::string_view rest = in.Rest();
  const bool is_open = mender.Push(rest, json) == Progress::kOpen;
  in.Advance(in.Rest().size() - rest.size());
  if (is_open) in.Peek();
  if (mender.Finish(json) != Progress::kComplete) return std::nullopt;
  absl::StatusOr<Json> value = ParseJsonValue(json, "the value");
  if (!value.ok()) return std::nullopt;
  return std::optional<Json>(std::in_place, *std::move(value));
}

// The next key of an object, with the comma before it and the colon after it. If there is none,
// `in` stays in its place.
std::optional<std::string> ReadKey(Cursor& in, bool is_first) {
  const size_t start = in.position();
  if ((is_first || in.Take(",")) && (in.Sees("\"") || in.Sees("'"))) {
    const std::optional<Json> key = ReadValue(in);
    if (key && in.Take(":")) return key->get<std::string>();
  }
  in.Rewind(start);
  return std::nullopt;
}

// The object's closing brace, or something that ends the call without it.
bool TakeObjectEnd(Cursor& in, std::string_view closing_tag) {
  const bool promises_more = in.Take(",");
  if (in.Take("}")) return true;
  return !promises_more && (in.SeesEnd() || (!closing_tag.empty() && in.Sees(closing_tag)));
}

class StreamedArguments final : public CallReader {
 public:
  StreamedArguments(std::string_view closing_tag, bool is_in_object)
      : closing_tag_(closing_tag), is_in_object_(is_in_object) {}

  Progress Read(std::string_view& text, ReplyEnd end, ArgumentWriter& arguments) override {
    const bool turn_ended = end == ReplyEnd::kTurnEnded;
    while (true) {
      if (value_) {
        std::string json;
        Progress progress = value_->Push(text, json);
        if (turn_ended) progress = value_->Finish(json);
        arguments.Append(json);
        if (progress != Progress::kComplete) return progress;
        arguments.End();
        value_.reset();
      }
      Cursor in(text, turn_ended);
      const std::optional<std::string> key = ReadKey(in, arguments.empty());
      const bool ends = !key && TakeEnd(in);
      if (in.undecided()) return Progress::kOpen;
      text = in.Rest();
      if (!key) return ends ? Progress::kComplete : Progress::kBroken;
      arguments.Begin(*key, ValueForm::kJson);
      value_.emplace();
    }
  }

 private:
  // The enclosing object must end too. Otherwise the brace may be part of a string whose quotes the
  // model has not escaped.
  bool TakeEnd(Cursor& in) const {
    if (!TakeObjectEnd(in, closing_tag_)) return false;
    if (!is_in_object_) return in.SeesEnd() || in.Sees("<");
    while (ReadKey(in, /*is_first=*/false)) {
      if (!ReadValue(in)) return false;
    }
    return TakeObjectEnd(in, closing_tag_);
  }

  const std::string_view closing_tag_;
  const bool is_in_object_;
  std::optional<JsonMender> value_;
};

// For arguments that have been read already.
class KnownArguments final : public CallReader {
 public:
  explicit KnownArguments(Json values) : values_(std::move(values)) {
    if (!values_.is_string()) return;
    // Some models put the object into a string, as OpenAI's API does.
    const std::optional<std::string> json = MendJson(values_.get_ref<const std::string&>());
    if (json) values_ = ParseJsonValue(*json, "the arguments").value_or(values_);
  }

  Progress Read(std::string_view& /*text*/, ReplyEnd /*end*/, ArgumentWriter& arguments) override {
    if (!values_.is_object() && !values_.is_null()) return Progress::kBroken;
    arguments.AddAll(values_);
    return Progress::kComplete;
  }

 private:
  Json values_;
};

std::optional<OpenedCall> Open(Cursor& in, std::string_view closing_tag, const Toolbox* tools) {
  if (!in.Take("{")) return std::nullopt;
  if (tools == nullptr) in.Take("{");  // Qwen2.5's template shows the model doubled braces.
  std::string name;
  std::optional<Json> arguments;
  Json::object_t others;
  const auto names_tool = [&] { return !name.empty() && (tools == nullptr || tools->Find(name)); };
  for (bool is_first = true; const auto key = ReadKey(in, std::exchange(is_first, false));) {
    const bool is_arguments = key == "arguments" || key == "parameters" || key == "args";
    if (is_arguments && others.empty() && names_tool() && in.Take("{")) {
      return OpenedCall{name, std::make_unique<StreamedArguments>(closing_tag, true)};
    }
    std::optional<Json> value = ReadValue(in);
    if (!value) return std::nullopt;
    if (is_arguments) {
      arguments = std::move(value);
    } else if (key == "name" && value->is_string()) {
      name = value->get<std::string>();
    } else if (key != "type" && key != "id") {
      others.emplace_back(*key, *std::move(value));
    }
  }
  // Without tags, an object that also has a "description" is a tool's definition.
  if (!TakeObjectEnd(in, closing_tag) || !names_tool() || (tools != nullptr && !others.empty())) {
    return std::nullopt;
  }
  // Small models write the arguments beside the name.
  if (!arguments) arguments.emplace(std::move(others));
  return OpenedCall{name, std::make_unique<KnownArguments>(*std::move(arguments))};
}

}  // namespace

std::optional<OpenedCall> OpenJsonCall(Cursor& in, std::string_view closing_tag) {
  return Open(in, closing_tag, nullptr);
}

std::optional<OpenedCall> OpenJsonCall(Cursor& in, const Toolbox& tools) {
  return Open(in, "", &tools);
}

bool SkipJsonValue(Cursor& in) { return ReadValue(in).has_value(); }

std::unique_ptr<CallReader> MakeJsonArgumentsReader(std::string_view closing_tag) {
  return std::make_unique<StreamedArguments>(closing_tag, /*is_in_object=*/false);
}

}  // namespace yoke
