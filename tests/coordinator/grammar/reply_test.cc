#include "absl/strings/str_cat.h"
#include "coordinator/chat/dialect.h"
#include "tests/coordinator/grammar/forms.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

const CallLayout& kTags = kQwenTags.layout;
const MaskOptions kProse = {.has_prose = true};

const ReplyForm::Tool kView = {
    "view",
    R"({"properties": {"path": {"type": "string"}, "start": {"type": "integer"},
                                   "mode": {"enum": ["a b", 1]}, "note": {"type": "string", "maxLength": 20},
                                   "tags": {"items": {}, "uniqueItems": true}}, "required": ["path"]})",
    true};

std::string Call(const std::string& name,
                 const std::vector<std::pair<std::string, std::string>>& arguments) {
  std::string text = "<tool_call>\n<function=" + name + ">\n";
  for (const auto& [key, value] : arguments) {
    absl::StrAppend(&text, "<parameter=", key, ">\n", value, "\n</parameter>\n");
  }
  return text + "</function>\n</tool_call>";
}

TEST(CallsTest, TaggedArgumentsComeInAnyOrder) {
  const std::string call = Call("view", {{"start", "5"}, {"mode", "a b"}, {"path", "\"</p>\n"}});
  ExpectTexts(
      {.layout = &kTags, .tools = {kView}, .needs_call = true},
      {call, call + "\n" + call, Call("view", {{"path", ""}, {"note", "a<b></b>"}, {"more", "x"}})},
      {"", "Text " + call, Call("view", {{"start", "5"}}),
       Call("view", {{"path", ""}, {"start", "x"}}),
       Call("view", {{"path", ""}, {"note", std::string(21, 'x')}}), Call("edit", {})});
}

TEST(CallsTest, SpaceBetweenTagsIsFree) {
  ExpectTexts({.layout = &kTags, .tools = {kView}, .needs_call = true},
              {"<tool_call><function=view><parameter=path>a</parameter><parameter=start>5"
               "</parameter>\n\n  <parameter=mode>a b</parameter></function></tool_call>"},
              {});
  ExpectTexts({.layout = &kGlm.layout, .tools = {kView}, .needs_call = true},
              {"<tool_call>view<arg_key>path</arg_key><arg_value>a</arg_value></tool_call>",
               "<tool_call>view\n<arg_key>path</arg_key>\n<arg_value>a</arg_value>\n</tool_call>"},
              {"<tool_call>view\n</tool_call>"});
}

TEST(CallsTest, GemmasArgumentsHaveBareKeysAndQuoteTokens) {
  const auto call = [](const std::string& arguments) {
    return "<|tool_call>call:view{" + arguments + "}<tool_call|>";
  };
  const std::string path = "path:<|\"|>\"a\"\n<|<|\"|>";
  ExpectTexts({.layout = &kGemma.layout, .tools = {kView}, .needs_call = true},
              {call(path) + call("start:5," + path), call(path + R"(,mode:<|"|>a b<|"|>)"),
               call(path + R"(,note:<|"|>short<|"|>,tags:[{key:<|"|>x<|"|>},1],more:null)")},
              {call("start:5"), call(R"("path":"a")"), call(path + R"(,start:<|"|>5<|"|>)"),
               call(path + R"(,mode:<|"|>b<|"|>)"),
               call(path + ",note:<|\"|>" + std::string(21, 'x') + "<|\"|>")});
}

TEST(CallsTest, AJsonCallHasAnySpaceAndOrder) {
  const auto tagged = [](const std::string& json) { return "<tool_call>" + json + "</tool_call>"; };
  ExpectTexts({.layout = &kQwenJson.layout, .tools = {kView, {"free"}}, .needs_call = true},
              {tagged(R"({"name":"view","arguments":{"path":"a"}})"),
               tagged("\n{\n \"arguments\" : {\"path\": \"a\"},\n \"name\": \"view\"\n}\n"),
               tagged(R"({"type": "function", "name": "view", "parameters": {"path": ""}})")},
              {tagged(R"({"arguments": {}, "name": "view"})"),
               tagged(R"({"name":"edit","arguments":{}})")});
}

TEST(CallsTest, AStringMayHoldTags) {
  Texts calls;
  for (const std::string& text :
       {std::string("x = \"</parameter>\""), Call("edit", {{"start", "x"}}) + "\nEnd",
        std::string("<a>\n  <parameter>b</parameter>\n</a>")}) {
    calls.push_back(Call("view", {{"path", text}, {"start", "1"}}));
  }
  ExpectTexts({.layout = &kTags, .tools = {kView}, .needs_call = true}, calls, {});
}

TEST(CallsTest, ATaggedArgumentMayBeSpeltAsInPython) {
  const ReplyForm::Tool set = {
      "set", R"({"properties": {"on": {"type": "boolean"}, "to": {"enum": [1, null]}}})", true};
  ExpectTexts({.layout = &kTags, .tools = {set}, .needs_call = true},
              {Call("set", {{"on", "True"}, {"to", "None"}})}, {Call("set", {{"on", "None"}})});
}

TEST(CallsTest, TextMaySurroundCallsButOpensNoOther) {
  const std::string call = Call("view", {{"path", "a"}});
  ExpectTexts({.layout = &kTags, .tools = {kView, {"free"}}},
              {"", "a <b", "Looking. " + call + " Then " + Call("free", {{"any", "thing"}}) + "\n",
               "<function=free>\n</function>", "<tool_call>\n<function=free>\n</function>",
               "<tool_call> is a tag."},
              {Call("edit", {}), "<function=view>\n</function>"}, kProse);
  ExpectTexts({.layout = &kTags}, {"No <calls.", "Use the <tool_call> tag, or <function=f>."},
              {call, "I will " + call, "Now.\n<tool_call> x", "a <function=view>"}, kProse);
}

TEST(CallsTest, AQuotedOpenerIsText) {
  const std::string edit = Call("edit", {});
  const std::string fenced = "```xml\n" + edit + "\n```\n";
  ExpectTexts({.layout = &kTags, .tools = {kView}},
              {"Write `<tool_call>`.", "Write `" + edit + "`.",
               fenced + Call("view", {{"path", "```"}}), "```\n<tool_call>",
               "~~~\n" + edit + "\n~~~", "````\n" + fenced + edit + "\n````", "`a <function=f> b`"},
              {fenced + edit, "`a`" + edit, "Use ``` for code.\n" + edit,
               Call("view", {{"path", "\n```\n"}}) + "\n" + edit},
              kProse);
  ExpectTexts({.layout = &kTags}, {edit}, {}, {.has_prose = true, .prefix = "```\n"});
}

TEST(CallsTest, JsonThatNamesNoToolIsText) {
  ExpectTexts({.layout = &kLlama3.layout, .tools = {kView}, .ruled_out = {"edit"}},
              {R"({"name": "Ada"})", R"({"name":"editor"})",
               R"({"name": "view", "parameters": {"path": ""}})",
               R"({"type": "function", "name": "view", "arguments": {"path": ""}})"},
              {R"({"name": "view", "parameters": {}})", R"({"name": "edit", "parameters": {}})",
               R"({"name":"edit","parameters":{}})",
               R"({"type": "function", "name": "edit", "parameters": {}})"},
              kProse);
}

TEST(CallsTest, OnlyAStrictToolIsRefusedOrValidated) {
  for (const char* schema : {R"({"type": "text"})", R"({"type": "string"})", "{"}) {
    ExpectTexts({.layout = &kTags, .tools = {{"f", schema}}, .needs_call = true},
                {Call("f", {{"a", "1"}})}, {});
    EXPECT_THAT(Compile({.layout = &kTags, .tools = {{"f", schema, true}}}),
                FailsWith("the tool \"f\""));
  }
  ASSERT_OK_AND_ASSIGN(const auto form,
                       Compile({.layout = &kTags, .tools = {kView, {"lax", kView.schema}}}));
  const std::string arguments = R"({"path": "", "tags": [1, 1]})";
  EXPECT_THAT(form->CheckCall("view", arguments), FailsWith(R"("uniqueItems" at "/tags")"));
  EXPECT_OK(form->CheckCall("lax", arguments));
  EXPECT_THAT(form->CheckCall("edit", "{}"), FailsWith("tool_choice"));
}

const ReplyForm kNull = {.answer_schema = R"({"const": null})", .follows_reasoning = true};

TEST(ReasoningTest, EndsAtItsFirstClosingTag) {
  ExpectTexts(kNull, {"a </thin <</think>\n\nnull", "x>x</think>null"},
              {"a</think>b</think>null", "null", "a</think>"},
              {.starts_in_reasoning = true, .reasoning_close = "</think>"});
}

TEST(ReasoningTest, GoesOnAfterAQuotedClosingTag) {
  ExpectTexts(kNull, {"Write `</think>` then.</think>null", "a `</think>null"},
              {"Write `</think>`null", "`a`</think>` b</think>null"},
              {.starts_in_reasoning = true, .reasoning_close = "</think>"});
}

TEST(ReasoningTest, ATokenThatClosesItMustFitTheAnswer) {
  const auto sample = Compile(kNull).value()->masks.NewSample(
      {.starts_in_reasoning = true, .reasoning_close = "</think>"});
  ASSERT_TRUE(Write(*sample, "</think"));
  EXPECT_TRUE(Allows(*sample, TokenOf(">n")));
  EXPECT_FALSE(Allows(*sample, TokenOf(">x")));
}

TEST(ReasoningTest, OpensOnlyFirstAndWhereTheTemplateReasons) {
  const TokenMasks masks = Compile(kNull).value()->masks;
  EXPECT_FALSE(Allows(*masks.NewSample({}), kThink));
  const MaskOptions may_reason = {.reasoning_open = "<think>", .reasoning_close = "</think>"};
  const auto sample = masks.NewSample(may_reason);
  EXPECT_TRUE(sample->Advance(kThink) && Write(*sample, "hm\n</think>\n\n"));
  EXPECT_FALSE(Allows(*sample, kThink));
  ExpectTexts(kNull, {"null"}, {}, may_reason);
}

TEST(MasksTest, ControlTokensCountAsTheirSpelling) {
  const TokenMasks masks = Compile({R"({"type": "string", "maxLength": 8})"}).value()->masks;
  for (const bool spells : {false, true}) {
    const auto sample = masks.NewSample({.spells_control_tokens = spells});
    ASSERT_TRUE(Write(*sample, "\""));
    EXPECT_FALSE(Allows(*sample, kEnd));
    EXPECT_EQ(sample->Advance(kControl), spells);
    EXPECT_FALSE(Allows(*sample, kControl));
  }
}

TEST(MasksTest, ATokenIsNotRejectedWithOneThatItContains) {
  Vocabulary vocabulary{.end_ids = {0}};
  for (const char* bytes : {"<end>", "\"", "a", "ar", "atar"}) {
    vocabulary.tokens.push_back({bytes, Token::Kind::kMerged});
  }
  const ReplyCompiler compiler(Tokenizer::Create(vocabulary).value());
  const auto form = compiler.Compile({.answer_schema = R"({"const": "atar"})"}).value();
  const auto sample = form->masks.NewSample({});
  ASSERT_TRUE(sample->Advance(1));
  EXPECT_FALSE(Allows(*sample, 3));
  EXPECT_TRUE(Allows(*sample, 4));
}

TEST(MasksTest, SpaceAndDigitsCannotGoOnForEver) {
  const std::string spaces(200, ' ');
  ExpectTexts({"{}"},
              {'"' + spaces + std::string(200, '7') + '"', "[" + spaces.substr(0, 64) + "]"},
              {"[" + spaces + "]", std::string(200, '7')});
}

TEST(ReplyCompilerTest, CompilesOnceAndLetsACallerLeave) {
  const ReplyCompiler compiler(SmallTokenizer());
  std::string names;
  for (int i = 0; i < 5000; ++i) absl::StrAppend(&names, "\"", i * 7919, "\",");
  const ReplyForm form = {"{\"enum\": [" + names + "0]}"};
  EXPECT_TRUE(absl::IsCancelled(compiler.Compile(form, [] { return true; }).status()));
  ASSERT_OK_AND_ASSIGN(const auto first, compiler.Compile(form));
  ASSERT_OK(compiler.Compile(kNull));
  EXPECT_EQ(compiler.Compile(form, [] { return true; }).value_or(nullptr), first);
}

}  // namespace
}  // namespace yoke::testing
