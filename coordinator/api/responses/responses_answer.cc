#include "coordinator/api/responses/responses_answer.h"

#include <ctime>
#include <utility>

#include "absl/strings/str_cat.h"
#include "coordinator/api/reply_parts.h"
#include "coordinator/service/random_id.h"
#include "coordinator/text/json_text.h"

namespace yoke {

using Json = nlohmann::ordered_json;

struct ResponsesAnswer::ItemKind {
  const char* type;
  const char* id_prefix;
  const char* events;  // What the names of its text's events start with.
  const char* field;   // Holds its text.
  const char* part;  // The type of the content part that has that field, or null if the item does.

  static const ItemKind kReasoning, kMessage, kFunctionCall, kCustomCall;
};

const ResponsesAnswer::ItemKind
    ResponsesAnswer::ItemKind::kReasoning = {"reasoning", "rs", "response.reasoning_text", "text",
                                             "reasoning_text"},
    ResponsesAnswer::ItemKind::kMessage = {"message", "msg", "response.output_text", "text",
                                           "output_text"},
    ResponsesAnswer::ItemKind::kFunctionCall = {"function_call", "fc",
                                                "response.function_call_arguments", "arguments"},
    ResponsesAnswer::ItemKind::kCustomCall = {"custom_tool_call", "ctc",
                                              "response.custom_tool_call_input", "input"};

namespace {

Json PartJson(std::string_view type, const std::string& text) {
  Json part = {{"type", type}, {"text", text}};
  if (type == "output_text")
    part.update({{"annotations", Json::array()}, {"logprobs", Json::array()}});
  return part;
}

Json UsageJson(const v1::Usage& usage) {
  return {{"input_tokens", usage.prompt_tokens()},
          {"input_tokens_details",
           {{"cached_tokens", usage.cached_tokens()}, {"cache_write_tokens", 0}}},
          {"output_tokens", usage.completion_tokens()},
          {"output_tokens_details", {{"reasoning_tokens", usage.reasoning_tokens()}}},
          {"total_tokens", usage.prompt_tokens() + usage.completion_tokens()}};
}

}  // namespace

ResponsesAnswer::ResponsesAnswer(const ResponsesCall& call, std::string model, ResponseStore& store)
    : call_(call),
      model_(std::move(model)),
      store_(store),
      id_(RandomId("resp_")),
      created_(std::time(nullptr)) {}

void ResponsesAnswer::WriteChoice(int choice, const JoinedReply& reply, TextSink write) {
  Events(choice, reply.response());
  write(DumpJson(final_));
}

std::string ResponsesAnswer::OpeningEvents(int /*prompt_tokens*/) {
  for (const char* type : {"response.created", "response.in_progress"}) {
    Emit(type, {{"response", ResponseJson("in_progress")}});
  }
  return std::exchange(events_, {});
}

std::string ResponsesAnswer::Events(int /*choice*/, const v1::GenerateResponse& response) {
  AddText(ItemKind::kReasoning, response.reasoning());
  ForEachPart(
      response, text_bytes_, [this](const std::string& text) { AddText(ItemKind::kMessage, text); },
      [this](const v1::ToolCallDelta& piece) { AddCall(piece); });
  open_calls_ -= response.tool_calls_size();
  if (open_ != nullptr && open_->part == nullptr && open_calls_ == 0) CloseItem(true);
  if (response.has_usage()) Finish(response);
  return std::exchange(events_, {});
}

std::string ResponsesAnswer::ClosingEvents() {
  Emit("response." + final_["status"].get<std::string>(), {{"response", final_}});
  return std::exchange(events_, {});
}

std::string ResponsesAnswer::ErrorEvents(int /*http_status*/, const absl::Status& error) const {
  Json response = ResponseJson("failed");
  response["error"] = {{"code", "server_error"}, {"message", std::string(error.message())}};
  return NextEvent("response.failed", {{"response", std::move(response)}});
}

// A client's event parser may drop comments before its idle timer sees them, and a swap or a long
// prompt can outlast that timer. This event repeats the tools, so most intervals get the comment.
std::string ResponsesAnswer::IdleEvent() {
  constexpr int kIntervalsPerEvent = 10;
  if (!output_.empty() || ++idle_events_ % kIntervalsPerEvent != 0) return Answer::IdleEvent();
  Emit("response.in_progress", {{"response", ResponseJson("in_progress")}});
  return std::exchange(events_, {});
}

void ResponsesAnswer::AddText(const ItemKind& kind, const std::string& text) {
  if (text.empty()) return;
  if (open_ != &kind) {
    const bool is_message = &kind == &ItemKind::kMessage;
    OpenItem(kind, is_message ? Json{{"role", "assistant"}} : Json{{"summary", Json::array()}});
  }
  AddToItem(text);
}

void ResponsesAnswer::AddCall(const v1::ToolCallDelta& piece) {
  if (!piece.id().empty()) {
    const auto offered = call_.tools.find(piece.name());
    const ClientTool tool =
        offered != call_.tools.end() ? offered->second : ClientTool{piece.name()};
    Json fields = {{"call_id", piece.id()}, {"name", tool.name}};
    if (!tool.space.empty()) fields["namespace"] = tool.space;
    OpenItem(tool.is_custom ? ItemKind::kCustomCall : ItemKind::kFunctionCall, fields);
    custom_input_ = {};
    ++open_calls_;
  }
  const std::string& json = piece.arguments();
  AddToItem(open_ == &ItemKind::kCustomCall ? custom_input_.Push(json) : json);
}

void ResponsesAnswer::OpenItem(const ItemKind& kind, const Json& fields) {
  CloseItem(/*is_complete=*/true);
  open_ = &kind;
  Json item = {{"id", ItemId(kind.id_prefix, id_, output_.size())},
               {"type", kind.type},
               {"status", "in_progress"}};
  item.update(fields);
  item[kind.part != nullptr ? "content" : kind.field] = kind.part != nullptr ? Json::array() : "";
  Emit("response.output_item.added", {{"output_index", output_.size()}, {"item", item}});
  output_.push_back(std::move(item));
  if (kind.part != nullptr) {
    EmitForItem("response.content_part.added", {{"part", PartJson(kind.part, "")}});
  }
}

void ResponsesAnswer::AddToItem(const std::string& delta) {
  if (delta.empty()) return;
  open_text_ += delta;
  EmitForItem(absl::StrCat(open_->events, ".delta"), {{"delta", delta}});
}

void ResponsesAnswer::CloseItem(bool is_complete) {
  if (open_ == nullptr) return;
  const std::string text = std::exchange(open_text_, {});
  Json& item = output_.back();
  item["status"] = is_complete ? "completed" : "incomplete";
  if (open_->part != nullptr) {
    item["content"].push_back(PartJson(open_->part, text));
  } else {
    item[open_->field] = text;
  }
  // Agents run a call once it is done, and nothing in half of a free text shows that it is half.
  if (is_complete || open_ != &ItemKind::kCustomCall) {
    Json done = {{open_->field, text}};
    if (item.contains("name")) done["name"] = item["name"];
    EmitForItem(absl::StrCat(open_->events, ".done"), done);
    if (open_->part != nullptr)
      EmitForItem("response.content_part.done", {{"part", item["content"][0]}});
    Emit("response.output_item.done", {{"output_index", output_.size() - 1}, {"item", item}});
  }
  open_ = nullptr;
}

void ResponsesAnswer::Finish(const v1::GenerateResponse& last) {
  const bool is_cut_off = last.finish_reason() == v1::FINISH_REASON_LENGTH;
  CloseItem(!is_cut_off && open_calls_ == 0);
  final_ = ResponseJson(is_cut_off ? "incomplete" : "completed");
  if (is_cut_off) final_["incomplete_details"] = {{"reason", "max_output_tokens"}};
  final_["usage"] = UsageJson(last.usage());
  if (!call_.stored_input.empty()) {
    store_.Add({id_, call_.previous_id, call_.stored_input, DumpJson(output_)});
  }
}

Json ResponsesAnswer::ResponseJson(const char* status) const {
  Json response = {{"id", id_},        {"object", "response"}, {"created_at", created_},
                   {"status", status}, {"error", nullptr},     {"incomplete_details", nullptr},
                   {"model", model_},  {"output", output_},    {"usage", nullptr}};
  response.update(ParseJsonObject(call_.echo, "the request").value_or(Json::object()));
  return response;
}

std::string ResponsesAnswer::NextEvent(const std::string& type, const Json& fields) const {
  Json data = {{"type", type}, {"sequence_number", sequence_}};
  data.update(fields);
  return TypedEvent(data);
}

void ResponsesAnswer::Emit(const std::string& type, const Json& fields) {
  if (call_.stream) events_ += NextEvent(type, fields);
  ++sequence_;
}

void ResponsesAnswer::EmitForItem(const std::string& type, const Json& fields) {
  Json all = {{"item_id", output_.back()["id"]}, {"output_index", output_.size() - 1}};
  if (open_->part != nullptr) all["content_index"] = 0;
  if (type.starts_with(ItemKind::kMessage.events)) all["logprobs"] = Json::array();
  all.update(fields);
  Emit(type, all);
}

}  // namespace yoke
