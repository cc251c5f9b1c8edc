#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

#include "coordinator/chat/reply_parser.h"
#include "coordinator/chat/text_model.h"
#include "coordinator/text/streaming.h"
#include "coordinator/text/utf8.h"
#include "tests/fuzz/targets.h"

namespace yoke::fuzz {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::ordered_json;

const Json& Conversation() {
  static const Json conversation = Json::parse(R"({
    "messages": [
      {"role": "system", "content": "Be brief."},
      {"role": "user", "content": "Zürich?"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"id": "1", "function": {"name": "weather", "arguments": {"city": "Zürich", "days": 2}}}]},
      {"role": "tool", "content": "21 °C", "tool_call_id": "1"}],
    "tools": [{"type": "function", "function": {"name": "weather", "parameters": {"properties": {
      "city": {"type": "string"}, "days": {"type": ["integer", "null"]}, "at": {"type": "array"}}}}}],
    "s": "Hello", "l": [3, 1, 2], "d": {"b": 1.5, "a": null}})");
  return conversation;
}

struct ScratchFolder {
  ScratchFolder() { fs::create_directory(path); }
  ~ScratchFolder() { fs::remove_all(path); }

  const fs::path path = fs::temp_directory_path() / ("yoke-fuzz-" + std::to_string(getpid()));
};

bool IsUtf8(std::string_view text) { return ValidUtf8Prefix(text) == text.size(); }

ReplyParts ParseReply(const ReplyFormat& format, std::string_view reply, size_t piece_bytes,
                      bool turn_ended) {
  ReplyParser parser(format);
  ReplyParts whole;
  const auto add = [&](const ReplyParts& parts) {
    YOKE_CHECK(IsUtf8(parts.reasoning) && IsUtf8(parts.text));
    whole.reasoning += parts.reasoning;
    whole.text += parts.text;
    for (const CallPiece& piece : parts.calls) {
      if (!piece.name.empty()) whole.calls.push_back({piece.name, piece.text_offset});
      whole.calls.back().arguments += piece.arguments;
      whole.calls.back().is_complete = piece.is_complete;
    }
  };
  while (!reply.empty()) {
    size_t size = 0;
    while (size < std::min(piece_bytes, reply.size()))
      size += FirstCharacter(reply.substr(size)).size;
    add(parser.Push(reply.substr(0, size)));
    reply.remove_prefix(size);
  }
  add(parser.Finish(turn_ended));
  return whole;
}

}  // namespace

bool IsJson(const std::string& text) {
  try {
    return !Json::parse(text).is_discarded();
  } catch (const Json::out_of_range&) {
    return true;  // Only a number that no double holds.
  } catch (const Json::parse_error&) {
    return false;
  }
}

void Template(std::string_view input) {
  const auto parsed = ChatTemplate::Create({.text = std::string(input)});
  if (!parsed.ok()) return;
  const absl::Status status = parsed->Render(Conversation()).status();
  YOKE_CHECK(status.ok() || absl::IsInvalidArgument(status));
}

// A tokenizer.json, a zero byte, and a text.
void TokenizerFile(std::string_view input) {
  static const ScratchFolder folder;
  const auto [file, text] = SplitAtZero(input);
  fs::remove(folder.path / "tokenizer.json");
  std::ofstream(folder.path / "tokenizer.json") << file;
  const absl::StatusOr<TextModel> model = LoadTextModel(folder.path);
  if (!model.ok()) return;
  const auto ids = model->tokenizer.Encode(text, {.add_bos = true});
  if (!ids.ok()) return;
  StreamDecoder decoder(model->tokenizer);
  std::string streamed;
  for (const TokenId id : *ids) {
    YOKE_CHECK(id >= 0 && id < model->tokenizer.size());
    streamed += decoder.Push(id);
  }
  streamed += decoder.Finish();
  YOKE_CHECK(IsUtf8(streamed) && streamed == model->tokenizer.Decode(*ids));
}

// A byte for the dialect, a byte for the settings, and a reply.
void ToolCalls(std::string_view input) {
  if (input.size() < 2) return;
  static const Toolbox tools(Conversation()["tools"]);
  const unsigned settings = static_cast<uint8_t>(input[1]);
  const ReplyFormat format{
      .dialect = Dialects()[static_cast<uint8_t>(input[0]) % Dialects().size()],
      .opening = (settings & 1) != 0 ? Opening::kInReasoning : Opening::kMayReason,
      .calls = {.tools = tools, .single_call = (settings & 2) != 0}};
  const bool turn_ended = (settings & 4) == 0;
  const std::string reply = ToValidUtf8(input.substr(2));
  const ReplyParts whole = ParseReply(format, reply, reply.size(), turn_ended);
  YOKE_CHECK(whole == ParseReply(format, reply, 1 + settings / 8, turn_ended));
  for (const CallPiece& call : whole.calls) {
    YOKE_CHECK(IsUtf8(call.arguments) && call.is_complete == IsJson(call.arguments));
  }
}

}  // namespace yoke::fuzz
