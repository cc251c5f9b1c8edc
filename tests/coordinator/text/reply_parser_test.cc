#include "coordinator/text/reply_parser.h"

#include <gmock/gmock.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <ostream>
#include <random>

#include "coordinator/text/json_text.h"
#include "coordinator/text/streaming.h"
#include "coordinator/text/utf8.h"

namespace yoke {

void PrintTo(const ReplyParts& parts, std::ostream* out) {
  *out << "reasoning [" << parts.reasoning << "] text [" << parts.text << "]";
  for (const ToolCall& call : parts.calls) *out << " call " << call.name << call.arguments;
}

namespace {

enum Family : uint8_t { kQwen, kDeepSeek, kLlama };  // In the order of CallSyntaxes().

constexpr char kTools[] = R"([{"function": {"name": "f", "parameters": {
  "$defs": {"count": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}},
  "properties": {
    "text": {"type": "string"}, "count": {"$ref": "#/$defs/count"}, "flag": {"type": "boolean"},
    "list": {"type": "array"}, "choice": {"enum": ["1", "2"]}, "loop": {"$ref": "#/$defs/loop"},
    "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]}}}}}])";

constexpr char kJsonCall[] =
    "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"text\": \"é\"}}\n</tool_call>";
constexpr char kXmlCall[] =
    "<tool_call>\n<function=f>\n<parameter=text>\né\n</parameter>\n</function>\n</tool_call>";
constexpr char kInvoke[] =
    "<｜DSML｜invoke name=\"f\">\n<｜DSML｜parameter name=\"text\" string=\"true\">é"
    "</｜DSML｜parameter>\n</｜DSML｜invoke>\n";
constexpr char kLlamaCall[] = R"({"name": "f", "parameters": {"text": "é"}})";
const ToolCall kCall = {"f", R"({"text":"é"})"};

std::string Block(const std::string& invokes) {
  return "<｜DSML｜tool_calls>\n" + invokes + "</｜DSML｜tool_calls>";
}

ReplyFormat FormatOf(Family family, bool starts_in_reasoning = false) {
  static const Toolbox tools(*ParseJsonValue(kTools, "the tools"));
  return {starts_in_reasoning, &CallSyntaxes()[family], tools};
}

void Append(const ReplyParts& news, ReplyParts& whole) {
  for (const std::string& text : {news.reasoning, news.text}) {
    EXPECT_EQ(ValidUtf8Prefix(text), text.size());
  }
  EXPECT_TRUE(news.reasoning.empty() || whole.text.empty());
  whole.reasoning += news.reasoning;
  whole.text += news.text;
  whole.calls.insert(whole.calls.end(), news.calls.begin(), news.calls.end());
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

// The parser gets what has been decoded before each byte for which `cuts_at(index)` holds.
template <typename Cuts>
ReplyParts ParseCut(const ReplyFormat& format, const std::string& reply, bool turn_ended,
                    const Cuts& cuts_at) {
  StreamDecoder decoder(ByteTokenizer());
  ReplyParser parser(format);
  ReplyParts whole;
  std::string piece;
  for (size_t i = 0; i < reply.size(); ++i) {
    if (cuts_at(i)) Append(parser.Push(std::exchange(piece, {})), whole);
    piece += decoder.Push(static_cast<uint8_t>(reply[i]));
  }
  Append(parser.Push(piece + decoder.Finish()), whole);
  Append(parser.Finish(turn_ended), whole);
  return whole;
}

// Also checks that a cut at any one byte, and cuts at all of them, change nothing.
ReplyParts Parse(const ReplyFormat& format, const std::string& reply, bool turn_ended = true) {
  const ReplyParts whole = ParseCut(format, reply, turn_ended, [](size_t) { return false; });
  EXPECT_EQ(ParseCut(format, reply, turn_ended, [](size_t) { return true; }), whole) << reply;
  for (size_t cut = 1; cut < reply.size() && !::testing::Test::HasFailure(); ++cut) {
    EXPECT_EQ(ParseCut(format, reply, turn_ended, [&](size_t i) { return i == cut; }), whole)
        << reply << " cut at " << cut;
  }
  return whole;
}

ReplyParts Parse(Family family, const std::string& reply) { return Parse(FormatOf(family), reply); }

std::string ArgumentsIn(Family family, const std::string& reply) {
  const ReplyParts parts = Parse(family, reply);
  return parts.calls.size() == 1 ? parts.calls[0].arguments : "no single call";
}

std::string XmlArgument(const std::string& name, const std::string& value) {
  return ArgumentsIn(kQwen, "<tool_call>\n<function=f>\n<parameter=" + name + ">\n" + value +
                                "\n</parameter>\n</function>\n</tool_call>");
}

TEST(ReplyParser, SeparatesReasoningFromText) {
  EXPECT_EQ(Parse({}, "<think>\nA <b>.\n</think>\n\nC </think>\n"),
            (ReplyParts{"A <b>.", "C </think>\n"}));
  EXPECT_EQ(Parse({.starts_in_reasoning = true}, "A\n</think>B"), (ReplyParts{"A", "B"}));
  EXPECT_EQ(Parse({.starts_in_reasoning = true}, "<think>A</thin"), (ReplyParts{"A</thin"}));
  EXPECT_EQ(Parse({}, "</think>\n\nB"), (ReplyParts{"", "B"}));
  EXPECT_EQ(Parse({}, " Write <think> so. "), (ReplyParts{"", " Write <think> so. "}));
  EXPECT_EQ(Parse(ReplyFormat(), kJsonCall), (ReplyParts{"", kJsonCall}));
}

TEST(ReplyParser, ReadsParallelCallsAfterProse) {
  const ReplyParts expected = {"Hm.", "Let me look.", {kCall, kCall}};
  const std::string start = "<think>Hm.</think>\n\nLet me look.\n\n";
  EXPECT_EQ(Parse(kQwen, start + kJsonCall + "\n" + kJsonCall + "\n"), expected);
  EXPECT_EQ(Parse(kQwen, start + kXmlCall + "\n" + kXmlCall), expected);
  EXPECT_EQ(Parse(kDeepSeek, start + Block(std::string(kInvoke) + kInvoke)), expected);
  EXPECT_EQ(Parse(kLlama, start + kLlamaCall + "; " + kLlamaCall), expected);
}

TEST(ReplyParser, ForgivesMissingLineBreaksAndTags) {
  for (const char* reply : {
           R"(So<tool_call>{"arguments":{"text":"é"},"name":"f"}</tool_call>)",
           R"(So<tool_call>{"name":"f","arguments":"{\"text\":\"é\"}"})",
           R"(So<tool_call>{"name":"f","arguments":{"text":"é"}}</tool_c)",
           "So<tool_call><function=f><parameter=text>é</parameter></function></tool_call>",
           "So\n<function=f>\n<parameter=text>\né\n</parameter>\n</function>\n</tool_call>",
           "So<tool_call><function=f><parameter=text>\né\n</function></tool_call>",
       }) {
    EXPECT_EQ(Parse(kQwen, reply), (ReplyParts{"", "So", {kCall}})) << reply;
  }
  EXPECT_EQ(ArgumentsIn(kQwen, "<tool_call>{\"name\":\"f\",\"arguments\":{\"text\":\"a\nb\"}}"),
            R"({"text":"a\nb"})");
  EXPECT_EQ(ArgumentsIn(kQwen, R"(<tool_call>{"name":"other"}</tool_call>)"), "{}");
}

TEST(ReplyParser, ReturnsWhatIsNoCallAsText) {
  for (const auto& [family, reply] : std::vector<std::pair<Family, std::string>>{
           {kQwen, "Use <tool_call> tags, if a < b."},
           {kQwen, R"(<tool_call>{"name": "f", "arguments": {"text": }}</tool_call>)"},
           {kQwen, R"(<tool_call>{"name": 1, "arguments": {}}</tool_call>)"},
           {kQwen, R"(<tool_call>{"name": "f", "arguments": [1]}</tool_call>)"},
           {kQwen, "<tool_call>\n<function=f>\n<parameter=text>\nCut off"},
           {kQwen, R"(<tool_call>{"name": "f", "arguments": )" + std::string(200, '{')},
           {kDeepSeek, Block("<｜DSML｜invoke name=\"f\">?")},
           {kLlama, R"(Here: {"name": "Ada", "parameters": {}} and {x})"},
       }) {
    EXPECT_EQ(Parse(family, reply), (ReplyParts{"", reply}));
  }
}

TEST(ReplyParser, TakesACallFromUnclosedReasoningOnlyIfItEndsTheTurn) {
  const std::string call = kXmlCall;
  const ReplyFormat format = FormatOf(kQwen, /*starts_in_reasoning=*/true);
  EXPECT_EQ(Parse(format, "Hm.\n" + call + "\n"), (ReplyParts{"Hm.", "", {kCall}}));
  EXPECT_EQ(Parse(format, call + call), (ReplyParts{"", "", {kCall, kCall}}));
  EXPECT_EQ(Parse(format, call + " Yes: " + call), (ReplyParts{call + " Yes:", "", {kCall}}));
  EXPECT_EQ(Parse(format, call + "</think>" + call), (ReplyParts{call, "", {kCall}}));
  EXPECT_EQ(Parse(format, call + " No."), (ReplyParts{call + " No."}));
  EXPECT_EQ(Parse(format, call, /*turn_ended=*/false), (ReplyParts{call}));
}

TEST(ReplyParser, StopsAtASingleCall) {
  ReplyFormat format = FormatOf(kQwen);
  format.single_call = true;
  EXPECT_EQ(Parse(format, std::string(kJsonCall) + "More" + kJsonCall),
            (ReplyParts{"", "", {kCall}}));
}

TEST(ReplyParser, TakesTypesFromTheSchema) {
  EXPECT_EQ(XmlArgument("text", "007"), R"({"text":"007"})");
  EXPECT_EQ(XmlArgument("text", "{\"a\": 1}"), R"({"text":"{\"a\": 1}"})");
  EXPECT_EQ(XmlArgument("text", "\n  </parameter> <b>\n"), R"({"text":"\n  </parameter> <b>\n"})");
  EXPECT_EQ(XmlArgument("count", "7"), R"({"count":7})");
  EXPECT_EQ(XmlArgument("count", "many"), R"({"count":"many"})");
  EXPECT_EQ(XmlArgument("flag", "True"), R"({"flag":true})");
  EXPECT_EQ(XmlArgument("list", "[1, \"a\"]"), R"({"list":[1,"a"]})");
  EXPECT_EQ(XmlArgument("choice", "2"), R"({"choice":"2"})");
  EXPECT_EQ(XmlArgument("maybe", "None"), R"({"maybe":null})");
  EXPECT_EQ(XmlArgument("maybe", "0.5"), R"({"maybe":0.5})");
  EXPECT_EQ(XmlArgument("loop", "1"), R"({"loop":1})");
  EXPECT_EQ(ArgumentsIn(kLlama, R"({"name":"f","parameters":{"count":"7","text":7,"list":"[]"}})"),
            R"({"count":7,"text":"7","list":[]})");
  EXPECT_EQ(ArgumentsIn(kDeepSeek,
                        "<｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"a\" string=\"true\">1"
                        "</｜DSML｜parameter><｜DSML｜parameter name=\"b\" string=\"false\">1"
                        "</｜DSML｜parameter></｜DSML｜invoke>"),
            R"({"a":"1","b":1})");
}

TEST(ReplyParser, GivesTheSamePartsWhereverARandomReplyIsCut) {
  const std::vector<std::string> fragments = {
      kJsonCall,  kXmlCall, kInvoke, Block(kInvoke), kLlamaCall, "<think>",
      "</think>", "\n",     " ",     "Text.",        "天",       "\xFF",
      "<",        "{",      "}",     "\"",           ";",        "\\"};
  std::mt19937 random(1);
  int calls = 0;
  for (int round = 0; round < 400 && !HasFailure(); ++round) {
    std::string reply;
    for (size_t count = random() % 7; count > 0; --count) {
      const std::string& fragment = fragments[random() % fragments.size()];
      const size_t cut = random() % fragment.size();
      const size_t damage = random() % 6;
      reply += damage == 0 ? fragment.substr(0, cut) : fragment.substr(damage == 1 ? cut : 0);
    }
    ReplyFormat format = FormatOf(static_cast<Family>(round % 3), random() % 3 == 0);
    format.single_call = random() % 4 == 0;
    const bool turn_ended = random() % 4 != 0;
    const ReplyParts whole = Parse(format, reply, turn_ended);
    EXPECT_EQ(ParseCut(format, reply, turn_ended, [&](size_t) { return random() % 4 == 0; }), whole)
        << reply;
    for (const ToolCall& call : whole.calls) EXPECT_TRUE(ParseJsonObject(call.arguments, "").ok());
    calls += static_cast<int>(whole.calls.size());
  }
  EXPECT_GT(calls, 50);
}

// Ten times the text would take a hundred times as long, if each piece read it from its start.
TEST(ReplyParser, KeepsUpWithALongCall) {
  for (const char* start : {R"(<tool_call>{"name": "f", "arguments": {"text": ")",
                            "<tool_call><function=f><parameter=text>"}) {
    const auto time_of = [&](int pieces) {
      const std::clock_t before = std::clock();
      ReplyParser parser(FormatOf(kQwen));
      parser.Push(start);
      for (int i = 0; i < pieces; ++i) parser.Push("<b> ");
      EXPECT_GT(parser.Finish(false).text.size(), 4 * pieces);
      return std::clock() - before;
    };
    EXPECT_LT(time_of(250'000), 30 * time_of(25'000));
  }
}

}  // namespace
}  // namespace yoke
