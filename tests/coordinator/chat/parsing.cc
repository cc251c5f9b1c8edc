#include "tests/coordinator/chat/parsing.h"

#include <gmock/gmock.h>

#include <nlohmann/json.hpp>

#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

constexpr char kTools[] = R"([
  {"function": {"name": "f", "parameters": {
    "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}},
    "properties": {
      "text": {"type": "string"}, "count": {"$ref": "#/$defs/count"}, "flag": {"type": "boolean"},
      "list": {"type": "array"}, "choice": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"},
      "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]}, "any": {},
      "note": {"type": ["string", "null"]}, "id": {"type": ["string", "integer"]}}}}},
  {"function": {"name": "save", "parameters": {
    "properties": {"path": {"type": "string"}, "text": {"type": "string"}}}}},
  {"function": {"name": "shell", "parameters": {"properties": {"command": {"type": "string"}}}}},
  {"function": {"name": "open", "parameters": {"type": "object"}}}])";

void ExpectUtf8(const std::string& text) { EXPECT_EQ(ValidUtf8Prefix(text), text.size()) << text; }

void Append(const ReplyParts& news, ReplyParts& whole) {
  ExpectUtf8(news.reasoning);
  ExpectUtf8(news.text);
  EXPECT_TRUE(news.reasoning.empty() || (whole.text.empty() && whole.calls.empty()));
  whole.reasoning += news.reasoning;
  whole.text += news.text;
  for (const CallPiece& piece : news.calls) {
    ExpectUtf8(piece.arguments);
    ASSERT_EQ(piece.name.empty(), !whole.calls.empty() && !whole.calls.back().is_complete);
    if (!piece.name.empty()) whole.calls.push_back({piece.name, piece.text_offset});
    whole.calls.back().arguments += piece.arguments;
    whole.calls.back().is_complete = piece.is_complete;
  }
}

// Its tokens are the bytes.
const Tokenizer& ByteTokenizer() {
  static const Tokenizer tokenizer = [] {
    Vocabulary vocabulary;
    for (int byte = 0; byte < 256; ++byte) {
      vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
    }
    return Tokenizer::Create(vocabulary).value();
  }();
  return tokenizer;
}

}  // namespace

void PrintTo(const ReplyParts& parts, std::ostream* out) {
  *out << "reasoning [" << parts.reasoning << "] text [" << parts.text << "]";
  for (const CallPiece& call : parts.calls) {
    *out << (call.is_complete ? " call " : " unfinished call ") << call.name << call.arguments
         << " at " << call.text_offset;
  }
}

ReplyFormat FormatOf(const ChatDialect& dialect, Opening opening) {
  static const Toolbox tools(*ParseJsonValue(kTools, "the tools"));
  return {&dialect, opening, {tools}};
}

ReplyParts ParseCut(const ReplyFormat& format, const Reply& reply,
                    const std::function<bool(size_t)>& cuts_at) {
  StreamDecoder decoder(ByteTokenizer());
  ReplyParser parser(format, reply.stops);
  ReplyParts whole;
  std::string piece;
  for (size_t i = 0; i < reply.text.size(); ++i) {
    if (cuts_at(i)) Append(parser.Push(std::exchange(piece, {})), whole);
    piece += decoder.Push(static_cast<uint8_t>(reply.text[i]));
  }
  Append(parser.Push(piece + decoder.Finish()), whole);
  Append(parser.Finish(reply.turn_ended), whole);
  return whole;
}

ReplyParts Parse(const ReplyFormat& format, const Reply& reply) {
  ReplyParts whole = ParseCut(format, reply, [](size_t) { return false; });
  for (const CallPiece& call : whole.calls) {
    EXPECT_EQ(ParseJsonObject(call.arguments, "").ok(), call.is_complete) << reply.text;
  }
  EXPECT_EQ(ParseCut(format, reply, [](size_t) { return true; }), whole) << reply.text;
  for (size_t cut = 1; cut < reply.text.size() && !::testing::Test::HasFailure(); ++cut) {
    EXPECT_EQ(ParseCut(format, reply, [&](size_t i) { return i == cut; }), whole)
        << reply.text << " cut at " << cut;
  }
  return whole;
}

ReplyParts Parse(const ChatDialect& dialect, const std::string& reply) {
  return Parse(FormatOf(dialect), {reply});
}

}  // namespace yoke
