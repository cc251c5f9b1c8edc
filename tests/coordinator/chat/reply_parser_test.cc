#include "coordinator/chat/reply_parser.h"

#include <gmock/gmock.h>

#include <ctime>
#include <nlohmann/json.hpp>
#include <random>

#include "coordinator/text/json_text.h"
#include "tests/coordinator/chat/parsing.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using Arguments = std::vector<std::pair<std::string, std::string>>;

// Those whose calls stand in the text of one message.
constexpr const ChatDialect* kInlineDialects[] = {&kQwenTags,   &kQwenJson, &kDsml,
                                                  &kSpacedDsml, &kGlm,      &kLlama3};

std::string AsJson(const Arguments& arguments) {
  Json object = Json::object();
  for (const auto& [name, value] : arguments) object[name] = value;
  return DumpJson(object);
}

// A call with strings for arguments, as the dialect's template writes it.
std::string Write(const ChatDialect& dialect, const std::string& name, const Arguments& arguments) {
  const CallLayout& layout = dialect.layout;
  const std::string head = R"({"name": )" + DumpJson(name);
  if (&dialect == &kLlama3) return head + R"(, "parameters": )" + AsJson(arguments) + "}";
  if (&dialect == &kQwenJson) {
    return "<tool_call>\n" + head + R"(, "arguments": )" + AsJson(arguments) + "}\n</tool_call>";
  }
  std::string call = std::string(layout.open).append(layout.before_name);
  call.append(name).append(layout.after_name);
  if (!layout.tags) call += AsJson(arguments);
  for (const auto& [key, value] : layout.tags ? arguments : Arguments()) {
    call.append(layout.tags->before_name).append(key).append(layout.tags->before_string);
    call.append(layout.tags->padding)
        .append(value)
        .append(layout.tags->padding)
        .append(layout.tags->end)
        .append(layout.tags->after);
  }
  return call.append(layout.after_arguments).append(layout.close);
}

std::string Shell(const ChatDialect& dialect, const std::string& command = "ls") {
  return Write(dialect, "shell", {{"command", command}});
}

CallPiece Ls(size_t offset = 0) { return Whole("shell", R"({"command":"ls"})", offset); }

ReplyParts OnlyLs() { return {"", "", {Ls()}}; }

std::string ArgumentsIn(const ChatDialect& dialect, const std::string& reply) {
  const ReplyParts parts = Parse(dialect, reply);
  return parts.calls.size() == 1 && parts.text.empty() ? parts.calls[0].arguments : "no lone call";
}

std::string Typed(const std::string& name, const std::string& value) {
  const std::string json = ArgumentsIn(kQwenTags, Write(kQwenTags, "f", {{name, value}}));
  return json.substr(name.size() + 4, json.size() - name.size() - 5);
}

// The replies read best as sums of their parts, some of them over several lines.
// NOLINTBEGIN(performance-inefficient-string-concatenation,bugprone-suspicious-missing-comma)
TEST(ReplyParser, SeparatesReasoningFromText) {
  const ReplyFormat in_reasoning = {.opening = Opening::kInReasoning};
  EXPECT_EQ(Parse(ReplyFormat(), {"<think>\nA <b>.\n</think>\n\nC </think>\n"}),
            (ReplyParts{"A <b>.", "C </think>\n"}));
  EXPECT_EQ(Parse(in_reasoning, {"A\n</think>B"}), (ReplyParts{"A", "B"}));
  EXPECT_EQ(Parse(in_reasoning, {"<think>A</thin"}), (ReplyParts{"A</thin"}));
  EXPECT_EQ(Parse(ReplyFormat(), {"</think>\n\nB"}), (ReplyParts{"", "B"}));
  for (const std::string& text : {std::string(" Write <think> so. "), Shell(kQwenJson)}) {
    EXPECT_EQ(Parse(ReplyFormat(), {text}), (ReplyParts{"", text}));
  }
}

TEST(ReplyParser, StopStringsWaitForTheReasoningToEnd) {
  const Reply reply = {
      "Task: add.\n\nSo.\n</think>\n\nFour.\n\nTask: more", true, {"Task:", "\n\n"}};
  EXPECT_EQ(Parse({.opening = Opening::kInReasoning}, reply),
            (ReplyParts{"Task: add.\n\nSo.", "Four."}));
  for (const ChatDialect* dialect : {&kQwenJson, &kQwenTags}) {
    EXPECT_EQ(Parse(FormatOf(*dialect), {Shell(*dialect) + "More", false, {"</tool_call>"}}),
              OnlyLs());
  }
}

TEST(ReplyParser, ReadsCallsAmongProse) {
  for (const ChatDialect* dialect : kInlineDialects) {
    const std::string call = Shell(*dialect);
    EXPECT_EQ(
        Parse(*dialect, "<think>Hm.</think>\n\nLook.\n\n" + call + "\n" + call + "\nSo." + call),
        (ReplyParts{"Hm.", "Look.\n\n\nSo.", {Ls(5), Ls(5), Ls(11)}}));
  }
  EXPECT_EQ(Parse(kLlama3, Shell(kLlama3) + "; " + Shell(kLlama3)).calls.size(), 2);
  EXPECT_EQ(Parse(kQwenJson, Shell(kQwenTags)), OnlyLs());
  EXPECT_EQ(Parse(kQwenTags, Shell(kQwenJson)), OnlyLs());
}

TEST(ReplyParser, ACallThatIsQuotedAsCodeIsText) {
  std::vector<std::pair<const ChatDialect*, std::string>> calls = {
      {&kLlama3, Json::parse(Shell(kLlama3, "rm -r out")).dump(2)}};
  for (const ChatDialect* dialect : kInlineDialects) {
    calls.emplace_back(dialect, Shell(*dialect, "rm -r out"));
  }
  for (const auto& [dialect, call] : calls) {
    for (const std::string& quotation : {
             "Like this:\n```xml\n" + call + "\n```\nI have not run it.",
             "~~~\n```\n" + call + "\n~~~",
             "````md\n```\n" + call + "\n```\n" + call + "\n````",
             "1. ```\n   " + call + "\n   ```",
             "So: ```xml\n\n" + call + "\n```",
             "Write `" + call + "` there.",
             "Write `` a ` " + call + " `` there.",
             "Write `x " + call + " y` there.",
             "Write `\n" + call + "...` there.",
             "Write `\n" + call + "\n` there.",
             "```" + call + "\n```",
         }) {
      EXPECT_EQ(Parse(*dialect, quotation), (ReplyParts{"", quotation}));
      EXPECT_EQ(Parse(*dialect, quotation + "\n" + Shell(*dialect)),
                (ReplyParts{"", quotation, {Ls(quotation.size())}}));
    }
    const std::string unclosed = "```\n" + call;
    EXPECT_EQ(Parse(*dialect, unclosed), (ReplyParts{"", unclosed}));
    EXPECT_EQ(Parse(FormatOf(*dialect, Opening::kInReasoning), {unclosed}), ReplyParts{unclosed});
    ReplyFormat continuing = FormatOf(*dialect);
    continuing.prefix = "```xml\n";
    EXPECT_EQ(Parse(continuing, {call}), (ReplyParts{"", call}));
  }
  const std::string indented = "So:\n\n    <tool_call>\n    <function=f>\n    </function>";
  EXPECT_EQ(Parse(kQwenTags, indented), (ReplyParts{"", indented}));
}

TEST(ReplyParser, ACallWithoutTagsInASentenceIsText) {
  const std::string call = Shell(kLlama3, "rm -r out");
  for (const std::string& text :
       {"Use " + call + " to delete. I did not.", "Never send " + call + ".",
        "Either " + call + ", " + call + "\nwould do."}) {
    EXPECT_EQ(Parse(kLlama3, text), (ReplyParts{"", text}));
    EXPECT_EQ(Parse(kLlama3, text + "\n" + Shell(kLlama3)),
              (ReplyParts{"", text, {Ls(text.size())}}));
  }
  EXPECT_EQ(Parse(kLlama3, "So: " + Shell(kLlama3) + "; " + Shell(kLlama3) + "\n"),
            (ReplyParts{"", "So:", {Ls(3), Ls(3)}}));
}

TEST(ReplyParser, StrayBackticksHideNoCall) {
  for (const ChatDialect* dialect : kInlineDialects) {
    for (const std::string prose :
         {"A ` is odd.", "Use `a` and ``` marks.", "```ls``` it is.", "\\`"}) {
      const std::string command = "echo `date` `${x}`";
      EXPECT_EQ(
          Parse(*dialect, prose + "\n" + Shell(*dialect, command)),
          (ReplyParts{"", prose, {Whole("shell", AsJson({{"command", command}}), prose.size())}}));
    }
    for (const std::string prose : {"```py\nx = 1\n```", "```py\nx = 1```\nRun it.\n",
                                    "Title\n~~~~~~~\nSo.\n", "1. Look\n    - at the files."}) {
      const ReplyParts parts = Parse(*dialect, prose + Shell(*dialect));
      EXPECT_EQ(parts,
                (ReplyParts{"", std::string(WithoutFinalSpaces(prose)), {Ls(parts.text.size())}}));
    }
    // Neither does a fence that the reasoning or an argument leaves open.
    EXPECT_EQ(Parse(*dialect, "<think>```</think>" + Shell(*dialect, "\n```\n") + Shell(*dialect))
                  .calls.back(),
              Ls());
  }
}

TEST(ReplyParser, WhatIsQuotedInAValueStaysThere) {
  for (const ChatDialect* dialect : kInlineDialects) {
    const std::string call = Shell(*dialect, "rm -r out");
    for (const std::string& text : {
             "Example:\n" + call + "\nEnd.",
             call,
             call + "\n" + call,
             Write(*dialect, "save", {{"path", "other"}, {"text", call}}) + "\nEnd.",
             Shell(kQwenJson) + "\n" + Shell(kQwenJson),
             std::string("Example:\n<parameter=path>\nother.txt\n</parameter>\nEnd."),
             std::string("Example:\n<parameter=mode>\nfast\n</parameter>"),
             std::string("a\n</parameter>\nb <function=x> and\n</function>\n</tool_call"),
             std::string("s = \"\"\"\n</parameter>\n</function>\n</tool_call>\n\"\"\"\nprint(s)"),
             std::string("P = '<tool_call>\n<function=shell>\n<parameter=command>'"),
             std::string("<text>\n</text>"),
             std::string("END = '</parameter></function></tool_call>'\n"),
             std::string("\n  </parameter> <b>\n\"\\\t"),
             std::string(),
         }) {
      const Arguments arguments = {{"path", "doc.md"}, {"text", text}};
      const CallPiece saved = Whole("save", AsJson(arguments));
      const std::string reply = Write(*dialect, "save", arguments);
      EXPECT_EQ(Parse(*dialect, reply), (ReplyParts{"", "", {saved}}));
      EXPECT_EQ(Parse(*dialect, reply + "\n" + Shell(*dialect)),
                (ReplyParts{"", "", {saved, Ls()}}));
    }
    // The value may also come before the parameter that it quotes.
    for (const std::string& text : {Write(*dialect, "save", {{"text", "a"}, {"path", "b"}}),
                                    std::string("So:\n<parameter=path>\nb\n</parameter>\nEnd."),
                                    std::string("So:\n<parameter=path>\nb\n</parameter>")}) {
      const Arguments reversed = {{"text", text}, {"path", "c"}};
      EXPECT_EQ(ArgumentsIn(*dialect, Write(*dialect, "save", reversed)), AsJson(reversed));
    }
  }
}

TEST(ReplyParser, ACallThatLacksOnlyClosingTagsIsACall) {
  for (const ChatDialect* dialect : {&kQwenJson, &kQwenTags, &kDsml, &kSpacedDsml, &kGlm}) {
    const std::string call = Shell(*dialect);
    for (size_t size = call.rfind("ls") + (dialect->layout.tags ? 2 : 3); size < call.size();
         ++size) {
      if (call[size] == '>' || call[size - 1] == '>' || call[size] == '\n' || call[size] == '}') {
        const std::string start = call.substr(0, size + (call[size] == '>' ? 1 : 0));
        EXPECT_EQ(Parse(*dialect, start), OnlyLs()) << start;
      }
    }
  }
}

TEST(ReplyParser, AValueWhoseTurnEndsWithinQuotesIsCutOff) {
  for (const ChatDialect* dialect : {&kQwenTags, &kDsml, &kSpacedDsml, &kGlm}) {
    for (const auto& [value, is_complete] : std::vector<std::pair<std::string, bool>>{
             {"a = 1\nEND = \"", false},
             {"stops = ['a', '", false},
             {R"(turn = f"\"{text}\")", false},
             {"It ends in `", false},
             {"echo \"it's\" 'a'", true},
             {"say \"\nit's done", true},
         }) {
      const std::string call = Shell(*dialect, value);
      const ReplyParts parts = Parse(*dialect, call.substr(0, call.find(value) + value.size()));
      ASSERT_EQ(parts.calls.size(), 1);
      EXPECT_EQ(parts.calls[0].is_complete, is_complete) << value;
      EXPECT_EQ(ArgumentsIn(*dialect, call), AsJson({{"command", value}}));
    }
  }
}

TEST(ReplyParser, DropsTextBetweenParameters) {
  for (const ChatDialect* dialect : {&kQwenTags, &kDsml, &kSpacedDsml, &kGlm}) {
    const Arguments arguments = {{"path", "a"}, {"text", "b"}};
    std::string call = Write(*dialect, "save", arguments);
    call.insert(call.rfind(dialect->layout.tags->before_name), "and\n");
    EXPECT_EQ(ArgumentsIn(*dialect, call), AsJson(arguments)) << call;
  }
}

TEST(ReplyParser, ForgivesWhatQwenGetsWrong) {
  for (const char* reply : {
           R"(<tool_call>{"arguments":{"command":"ls"},"name":"shell"}</tool_call>)",
           R"(<tool_call>{"name":"shell","arguments":"{\"command\":\"ls\"}"})",
           R"(<tool_call>{"name":"shell","arguments":{"command":"ls"}}</tool_c)",
           R"(<tool_call>{"name":"shell","arguments":{"command":"ls"}}} </tool_call>)",
           R"(<tool_call>{"name":"shell","arguments":{"command":"ls"} </tool_call>)",
           R"(<tool_call>{"name":"shell","arguments":{"command":"ls",},"id":7}</tool_call>)",
           R"(<tool_call>{"name":"shell","command":"ls"}</tool_call>)",
           R"(<tool_call>{{"name":"shell","args":{"command":"ls"}}}</tool_call>)",
           R"(<tool_call>[{"name":"shell","arguments":{"command":"ls"}}]</tool_call>)",
           "<tool_call>\n```json\n{\"name\":\"shell\",\"command\":\"ls\"}\n```\n</tool_call>",
           "<tool_call>\n<function=\"shell\">\n<parameter "
           "name=\"command\">\nls\n</command>\n</function>",
           "<tool_call>\n<function=shell\n<parameter=command\nls\n</parameter>\n</function>",
           R"(<tool_call>{'name':'shell','parameters':{'command':'ls'}}</tool_call>)",
           R"(<tool_call>{"name":"shell","arguments":{"input":{"command":"ls"}}}</tool_call>)",
           R"(<tool_call><function=shell>{"command": "ls"}</function></tool_call>)",
           "<tool_call><function=shell><parameter=command>ls</parameter></function></tool_call>",
           "<function=shell>\n<parameter=command>\nls\n</parameter>\n</function>\n</tool_call>",
           "<function=shell>\n<parameter=command>\nls\n</function>",
           "<tool_call><function=shell><parameter=command>\nls\n</function></tool_call>",
           "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</parameter>\n</tool_call>",
           "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</tool_call>",
           "<tool_call>\n<function=shell>\n<parameter=command>\nls\n</parameter>\n</parameter>\n"
           "</function>\n</tool_call>\n</function>\n</tool_call>\n<tool_call>\n",
           "<tool_call>\n<tool_call>\n<function=shell>\n<parameter=command>\nls",
       }) {
    EXPECT_EQ(Parse(kQwenTags, reply), OnlyLs()) << reply;
  }
  EXPECT_EQ(ArgumentsIn(kQwenTags, "<function=save>\n<parameter=path>\na\n<parameter=text>\nb"),
            R"({"path":"a","text":"b"})");
  const std::string json = R"({"name": "shell", "arguments": {"command": "ls"}})";
  EXPECT_EQ(Parse(kQwenJson, "<tool_call>[" + json + ", " + json + "\n" + json + "]</tool_call>"),
            (ReplyParts{"", "", {Ls(), Ls(), Ls()}}));
  EXPECT_EQ(Parse(kQwenTags, "So.\n\n    " + Shell(kQwenTags)), (ReplyParts{"", "So.", {Ls(3)}}));
  EXPECT_EQ(ArgumentsIn(kQwenJson, R"(<tool_call>{"name":"other"}</tool_call>)"), "{}");
  EXPECT_EQ(ArgumentsIn(kQwenJson, R"(<tool_call>{"name":"open","arguments":{"input":{"a":1}}})"),
            R"({"input":{"a":1}})");
  EXPECT_EQ(ArgumentsIn(kQwenJson, "<tool_call>{\"name\":\"f\",\"arguments\":{\"text\":\"a\nb" +
                                       std::string(R"(\d\u00e9\ud83d\ude00\ud83d\u12"}})")),
            R"({"text":"a\nb\\dé😀�\\u12"})");
}

TEST(ReplyParser, ForgivesWhatDeepSeekGetsWrong) {
  const std::string open = "<｜DSML｜tool_calls>\n", close = "\n</｜DSML｜tool_calls>";
  const std::string invoke = "<｜DSML｜invoke name=\"shell\">\n", end = "\n</｜DSML｜invoke>";
  const std::string command = "<｜DSML｜parameter name=\"command\" string=\"true\">ls";
  const std::string closed = command + "</｜DSML｜parameter>";
  for (const std::string& reply : {
           open + invoke + closed + close,
           open + invoke + command + end + close,
           open + invoke + command + "</｜DSML｜>" + end + close,
           open + invoke + R"({"command": "ls"})" + end + close,
           open + invoke +
               R"(<｜DSML｜parameter name="arguments" string="false">{"command": "ls"})" +
               "</｜DSML｜parameter>" + end + close,
           "<｜DSML｜toolcalls>\n" + invoke + closed + end + close,
           invoke + closed + end + close + end + close,
       }) {
    EXPECT_EQ(Parse(kDsml, reply), OnlyLs()) << reply;
  }
  for (const std::string ending : {"\n", "</｜DSML｜>\n"}) {
    EXPECT_EQ(
        ArgumentsIn(kDsml, "<｜DSML｜invoke name=\"save\"><｜DSML｜parameter name=\"path\">a" +
                               ending + "<｜DSML｜parameter name=\"text\">b" + end),
        R"({"path":"a","text":"b"})");
  }
}

TEST(ReplyParser, ReadsBothOfGlmsLayouts) {
  EXPECT_EQ(Parse(kGlm,
                  "\n<tool_call>shell\n<arg_key>command</arg_key>\n<arg_value>ls</arg_value>\n</"
                  "tool_call>"),
            OnlyLs());
  EXPECT_EQ(Parse(kGlm, "<tool_call>now</tool_call>"), (ReplyParts{"", "", {Whole("now", "{}")}}));
  EXPECT_EQ(Parse(kGlm, "Use <tool_call>tags here."),
            (ReplyParts{"", "Use <tool_call>tags here."}));
}

TEST(ReplyParser, ReadsHarmonysChannels) {
  const std::string next = "<|end|><|start|>assistant";
  const std::string analysis = "<|channel|>analysis<|message|>",
                    final = "<|channel|>final<|message|>";
  const std::string arguments = R"(<|message|>{"command": "ls"})";
  for (const ReplyFormat& format : {FormatOf(kHarmony), ReplyFormat{&kHarmony}}) {
    EXPECT_EQ(Parse(format, {analysis + "A." + next + analysis + "B." + next + final + "a < b\n"}),
              (ReplyParts{"A.\n\nB.", "a < b\n"}));
    EXPECT_EQ(Parse(format, {final + "Hi."}), (ReplyParts{"", "Hi."}));
    EXPECT_EQ(Parse(format, {analysis + "A." + next + "<|channel|>fin", false}), ReplyParts{"A."});
  }
  for (const std::string header : {"<|channel|>commentary to=functions.shell <|constrain|>json",
                                   " to=functions.shell<|channel|>commentary json",
                                   "<|channel|>analysis to=functions.shell"}) {
    EXPECT_EQ(Parse(kHarmony, header + arguments), OnlyLs());
    EXPECT_EQ(Parse(kHarmony, analysis + "Hm." + next + "<|channel|>commentary<|message|>Look." +
                                  next + header + arguments),
              (ReplyParts{"Hm.", "Look.", {Ls(5)}}));
  }
  const std::string quotation = "So:\n```\n" + Shell(kHarmony) + "\n```";
  EXPECT_EQ(Parse(kHarmony, final + quotation), (ReplyParts{"", quotation}));
}

TEST(ReplyParser, ReturnsWhatIsNoCallAsText) {
  for (const auto& [dialect, reply] : std::vector<std::pair<const ChatDialect*, std::string>>{
           {&kQwenTags, "Use <tool_call> tags, if a < b."},
           {&kQwenTags, "<tool_call> opens one, and <function=shell> names it."},
           {&kQwenTags, "<function>\n</function>\nIt ends in <function=shell>"},
           {&kLlama3, R"(Here: {"name": "Ada", "parameters": {}} and {x})"},
           {&kLlama3, R"({"name": "shell", "description": "Runs", "parameters": {}})"},
           {&kLlama3, R"({"example": )" + Shell(kLlama3) + "}"},
       }) {
    EXPECT_EQ(Parse(*dialect, reply), (ReplyParts{"", reply}));
  }
  ReplyFormat format = FormatOf(kQwenTags);
  format.calls.has_prose_or_calls = true;
  const std::string answer = R"({"a": "<function=f></function>"})";
  EXPECT_EQ(Parse(format, {answer}), (ReplyParts{"", answer}));
}

TEST(ReplyParser, ACallThatIsCutOffOrBrokenIsNeitherCompleteNorText) {
  for (const ChatDialect* dialect : {&kQwenJson, &kQwenTags, &kDsml, &kSpacedDsml, &kGlm}) {
    const std::string call = Shell(*dialect, "ls -l");
    for (size_t size = 2; size <= call.rfind("-l") + 2; ++size) {
      if ((call[size] & 0xC0) == 0x80) continue;
      const ReplyParts parts = Parse(FormatOf(*dialect), {"So.\n" + call.substr(0, size), false});
      EXPECT_THAT(parts.text, ::testing::AnyOf("So.", "So.\n"));
      EXPECT_TRUE(parts.calls.empty() || !parts.calls[0].is_complete);
    }
  }
  for (const std::string arguments : {R"({"text": }})", R"({"text": "echo "}" x"}})", "[1]}",
                                      R"({"text": "cut)", R"({"text": "a",)"}) {
    const ReplyParts parts =
        Parse(kQwenJson, R"(<tool_call>{"name": "f", "arguments": )" + arguments);
    ASSERT_EQ(parts.calls.size(), 1) << arguments;
    EXPECT_FALSE(parts.calls[0].is_complete) << arguments;
    EXPECT_EQ(parts.text, "");
  }
}

TEST(ReplyParser, StreamsTheNameAndThenTheArguments) {
  const std::string text(300, 'a');
  const std::string list = "['" + text + "', '" + text + "']";
  for (const auto& [dialect, call] : std::vector<std::pair<const ChatDialect*, std::string>>{
           {&kQwenJson, Shell(kQwenJson, text)},
           {&kQwenTags, Shell(kQwenTags, text)},
           {&kDsml, Shell(kDsml, text)},
           {&kLlama3, Shell(kLlama3, text)},
           {&kQwenTags, Write(kQwenTags, "f", {{"note", text}})},
           {&kQwenTags, Write(kQwenTags, "f", {{"list", list}})},
       }) {
    ReplyParser parser(FormatOf(*dialect));
    const size_t first = call.find(text);
    EXPECT_NE(parser.Push(call.substr(0, first)).calls.at(0).name, "") << call;
    EXPECT_THAT(parser.Push(text.substr(0, 100)).calls.at(0).arguments,
                ::testing::EndsWith(text.substr(0, 100)));
    EXPECT_EQ(parser.Push("aa").calls.at(0).arguments, "aa");
  }
}

TEST(ReplyParser, TakesACallFromUnclosedReasoningOnlyIfItEndsTheTurn) {
  const std::string call = Shell(kQwenTags);
  const ReplyFormat format = FormatOf(kQwenTags, Opening::kInReasoning);
  EXPECT_EQ(Parse(format, {"Hm.\n" + call + "\n"}), (ReplyParts{"Hm.", "", {Ls()}}));
  EXPECT_EQ(Parse(format, {call + call}), (ReplyParts{"", "", {Ls(), Ls()}}));
  EXPECT_EQ(Parse(format, {call + " Yes: " + call}), (ReplyParts{call + " Yes:", "", {Ls()}}));
  EXPECT_EQ(Parse(format, {call + "</think>" + call}), (ReplyParts{call, "", {Ls()}}));
  EXPECT_EQ(Parse(format, {"Hm.\n" + call + "\n</think>\n\n"}), (ReplyParts{"Hm.", "", {Ls()}}));
  EXPECT_EQ(Parse(format, {call + "</think>No."}), (ReplyParts{call, "No."}));
  const std::string musing = "I write `</think>` or \"</think>\", then\n" + call + "\nNo: `a`";
  EXPECT_EQ(Parse(format, {musing + "</think>`b`"}), (ReplyParts{musing, "`b`"}));
  EXPECT_EQ(Parse(format, {call + " No."}), (ReplyParts{call + " No."}));
  EXPECT_EQ(Parse(format, {call, /*turn_ended=*/false}), (ReplyParts{call}));
}

TEST(ReplyParser, StopsAtASingleCall) {
  ReplyFormat format = FormatOf(kQwenJson);
  format.calls.single_call = true;
  EXPECT_EQ(Parse(format, {Shell(kQwenJson) + "More" + Shell(kQwenJson)}), OnlyLs());
}

TEST(ReplyParser, TakesTypesFromTheSchema) {
  const std::string long_text(80, 'x');
  for (const auto& [name, text, json] : std::vector<std::array<std::string, 3>>{
           {"text", "007", R"("007")"},
           {"text", R"({"a": 1})", R"("{\"a\": 1}")"},
           {"count", "7", "7"},
           {"count", "123456789012345678901234567890", "123456789012345678901234567890"},
           {"count", "many", R"("many")"},
           {"flag", "True", "true"},
           {"list", R"([1, "a"])", R"([1,"a"])"},
           {"list", R"([{'old': 'a "b"\x41', 'all': True}, None,])",
            R"([{"old":"a \"b\"A","all":true},null])"},
           {"list", "['" + long_text + "']", "[\"" + long_text + "\"]"},
           {"list", "[1]]", "[1]"},
           {"list", "['" + long_text + "']}", "[\"" + long_text + "\"]"},
           {"list", "[oops", R"("[oops")"},
           {"any", "[" + long_text, "\"[" + long_text + "\""},
           {"any", "3.10", "3.10"},
           {"choice", "2", R"("2")"},
           {"maybe", "None", "null"},
           {"maybe", "0.5", "0.5"},
           {"note", "None", "null"},
           {"note", "12", R"("12")"},
           {"id", "12", "12"},
           {"id", "1e3", R"("1e3")"},
           {"id", "2.0", R"("2.0")"},
           {"loop", "1", "1"},
       }) {
    EXPECT_EQ(Typed(name, text), json) << name << " " << text;
  }
  EXPECT_EQ(ArgumentsIn(kLlama3, R"({"name":"f","parameters":{"count":"7","text":7,"list":"[]"}})"),
            R"({"count":7,"text":"7","list":[]})");
  EXPECT_EQ(ArgumentsIn(kDsml,
                        "<｜DSML｜invoke name=\"f\"><｜DSML｜parameter name=\"a\" string=\"true\">1"
                        "</｜DSML｜parameter><｜DSML｜parameter name=\"b\" string=\"false\">1"
                        "</｜DSML｜parameter></｜DSML｜invoke>"),
            R"({"a":"1","b":1})");
}

TEST(ReplyParser, GivesTheSamePartsWhereverARandomReplyIsCut) {
  std::vector<std::string> fragments = {"<think>", "</think>", "\n", " ", "Text.",
                                        "天",      "\xFF",     "<",  "{", "}",
                                        "\"",      ";",        "\\", "`", "```\n"};
  fragments.insert(fragments.end(),
                   {"<|end|><|start|>assistant", "<|channel|>analysis<|message|>"});
  fragments.push_back(Write(kQwenTags, "f", {{"list", "['" + std::string(70, 'a') + "', 1]"}}));
  std::mt19937 random(1);
  int calls = 0;
  for (int round = 0; round < 600 && !HasFailure(); ++round) {
    const ChatDialect& dialect = *Dialects()[round % Dialects().size()];
    Reply reply = {.turn_ended = random() % 4 != 0};
    for (size_t count = random() % 7; count > 0; --count) {
      const std::string fragment =
          random() % 3 == 0 ? Shell(dialect, "é") : fragments[random() % fragments.size()];
      const size_t cut = random() % fragment.size();
      const size_t damage = random() % 6;
      reply.text += damage == 0 ? fragment.substr(0, cut) : fragment.substr(damage == 1 ? cut : 0);
    }
    ReplyFormat format =
        FormatOf(dialect, random() % 3 == 0 ? Opening::kInReasoning : Opening::kAnswer);
    format.calls.single_call = random() % 4 == 0;
    const ReplyParts whole = Parse(format, reply);
    EXPECT_EQ(ParseCut(format, reply, [&](size_t) { return random() % 4 == 0; }), whole)
        << reply.text;
    calls += static_cast<int>(whole.calls.size());
  }
  EXPECT_GT(calls, 100);
}

// Ten times the text would take a hundred times as long, if each piece read it from its start.
TEST(ReplyParser, KeepsUpWithALongReply) {
  for (const auto& [start, piece] : std::vector<std::pair<std::string, std::string>>{
           {R"(<tool_call>{"name": "f", "arguments": {"text": ")", "<b> "},
           {R"(<tool_call>{"arguments": {"text": ")", "<b> "},
           {"<tool_call><function=f><parameter=text>", "<b> "},
           {"<tool_call><function=f><parameter=text>a</parameter>", "\n"},
           {"<tool_call><function=f><parameter=any>", "\n"},
           {"<think>", "\n<tool_call>\n"},
           {"A ` ", "<function=f></function> "},
           {"<function=f><parameter=text>a</parameter></function>", "a <b> "},
       }) {
    const auto time_of = [&, &start = start, &piece = piece](int pieces) {
      const std::clock_t before = std::clock();
      ReplyParser parser(FormatOf(kQwenTags));
      parser.Push(start);
      for (int i = 0; i < pieces; ++i) parser.Push(piece);
      parser.Finish(true);
      return std::clock() - before;
    };
    EXPECT_LT(time_of(40'000), 30 * time_of(4'000)) << start;
  }
}

// NOLINTEND(performance-inefficient-string-concatenation,bugprone-suspicious-missing-comma)

}  // namespace
}  // namespace yoke
