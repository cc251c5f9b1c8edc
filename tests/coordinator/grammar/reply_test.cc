#include "absl/strings/str_cat.h"
#include "tests/coordinator/grammar/forms.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

constexpr CallLayout kTags = {
    .open = "<call>",
    .before_name = "<function=",
    .after_name = ">\n",
    .tags = ArgumentTags{"<parameter=", ">\n", ">\n", "\n", "</parameter>"},
    .after_arguments = "</function>",
    .between = "</call>\n<call>",
    .close = "</call>",
    .other_openers = {"<function="}};

const ReplyForm::Tool kView = {
    "view",
    R"({"properties": {"path": {"type": "string"}, "start": {"type": "integer"},
                                   "mode": {"enum": ["a b", 1]}, "note": {"type": "string", "maxLength": 20},
                                   "tags": {"items": {}, "uniqueItems": true}}, "required": ["path"]})",
    true};

std::string Call(const std::string& name,
                 const std::vector<std::pair<std::string, std::string>>& arguments) {
  std::string text = "<call><function=" + name + ">\n";
  for (const auto& [key, value] : arguments) {
    absl::StrAppend(&text, "<parameter=", key, ">\n", value, "\n</parameter>\n");
  }
  return text + "</function></call>";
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

TEST(CallsTest, TextMaySurroundCallsButOpensNoOther) {
  const std::string call = Call("view", {{"path", "a"}});
  ExpectTexts({.layout = &kTags, .tools = {kView, {"free"}}},
              {"", "a <b", "Looking. " + call + " Then " + Call("free", {{"any", "thing"}}) + "\n"},
              {"a <call> b", Call("edit", {}), "<function=view>"});
  ExpectTexts({.layout = &kTags}, {"No <calls."}, {call, "a <function=view>"});
}

TEST(CallsTest, AQuotedOpenerIsText) {
  const std::string fenced = "```xml\n" + Call("edit", {}) + "\n```\n";
  ExpectTexts({.layout = &kTags, .tools = {kView}},
              {"Write `<call>`.", fenced + Call("view", {{"path", "```"}}), "```\n<call>"},
              {fenced + Call("edit", {}), "`a` <call> b"});
}

TEST(CallsTest, JsonThatNamesNoToolIsText) {
  static constexpr CallLayout kUntagged = {.open = R"({"name":)",
                                           .before_name = " ",
                                           .after_name = R"(, "parameters": )",
                                           .after_arguments = "}",
                                           .between = R"(; {"name":)",
                                           .quotes_name = true};
  ExpectTexts({.layout = &kUntagged, .tools = {kView}, .ruled_out = {"edit"}},
              {R"({"name": "Ada"})", R"({"name": "view", "parameters": {"path": ""}})"},
              {R"({"name": "view", "parameters": {}})", R"({"name": "edit", "parameters": {}})"});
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
