#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "coordinator/grammar/matcher.h"
#include "coordinator/grammar/reply_grammar.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using testing::FailsWith;
using Texts = std::vector<std::string>;

absl::StatusOr<ReplyGrammar> Compile(const std::string& text) {
  const Json schema = Json::parse(text);
  const NamedSchema answer{.label = "it", .schema = &schema};
  return MakeReplyGrammar({.answer = &answer});
}

bool Matches(Matcher& matcher, Grammar::State start, const std::string& text) {
  Matcher::Position position = matcher.Start(start);
  for (const char byte : text) position = matcher.Next(position, byte);
  return matcher.MayEnd(matcher.KeepOnly(position));
}

void Check(const std::string& schema, const Texts& good, const Texts& bad) {
  ASSERT_OK_AND_ASSIGN(const ReplyGrammar reply, Compile(schema));
  Matcher matcher(reply.grammar);
  for (const std::string& text : good)
    EXPECT_TRUE(Matches(matcher, reply.answer, text)) << schema << text;
  for (const std::string& text : bad)
    EXPECT_FALSE(Matches(matcher, reply.answer, text)) << schema << text;
}

TEST(SchemaTest, AnyValue) {
  Check("{}", {"0", "-0.5e-10", "[]", "[1, [true,null], {}]", "{\n  \"a\": {\"b\":\"\"}\n}"},
        {"", "01", "1.", "-", "[1,]", "{,}", "{\"a\"}", "{\"a\":1,}", "nul", "[1]]", "1e999"});
}

TEST(SchemaTest, StringsAreWellFormedAndCountCharacters) {
  Check(R"({"type": "string", "minLength": 1, "maxLength": 2})",
        {R"("a")", R"("é😀")", R"("\n\u00e9")", R"("\ud83d\ude00x")"},
        {R"("")", R"("abc")", "\"\n\"", R"("\x")", R"("\ud83d")", R"("\ude00")", "\"\xC3\"",
         "\"\xC0\x80\"", "\"\xED\xA0\x80\""});
}

TEST(SchemaTest, NumbersKeepTheirBounds) {
  for (const auto& [low, high] : {std::pair(-120, -7), {-10, 0}, {-1, 1}, {0, 9}, {17, 213}}) {
    for (const bool open : {false, true}) {
      for (const char* type : {"integer", "number"}) {
        Texts good, bad;
        for (int halves = -500; halves <= 500; ++halves) {
          const bool within = open ? halves > 2 * low && halves < 2 * high
                                   : halves >= 2 * low && halves <= 2 * high;
          (within && (halves % 2 == 0 || type[0] == 'n') ? good : bad)
              .push_back(absl::StrCat(halves / 2.0));
        }
        if (type[0] == 'n') (open ? bad : good).push_back(absl::StrCat(high, ".0"));
        Check(Json{{"type", type},
                   {open ? "exclusiveMinimum" : "minimum", low},
                   {open ? "exclusiveMaximum" : "maximum", high}}
                  .dump(),
              good, bad);
      }
    }
  }
  Check(R"({"type": "integer", "minimum": 0.5, "maximum": 1e30})", {"1", "9007199254740991"},
        {"0"});
}

TEST(SchemaTest, Objects) {
  Check(
      R"({"properties": {"a": {"type": "null"}, "b": {"enum": [1, 12, "x"]}, "c": true, "d": false},
            "required": ["b"]})",
      {R"({"b":1})", R"({ "a": null, "b": 12, "c": [] })", R"({"b": "x", "c": 0})"},
      {"{}", R"({"a":null})", R"({,"b":1})", R"({"b":1,})", R"({"b":2})", R"({"b":1,"d":1})"});
  Check(R"({"type": "object", "additionalProperties": {"type": "boolean"}})",
        {"{}", R"({"x": true, "y": false})"}, {R"({"x": 1})"});
  Check(R"({"type": "object", "additionalProperties": false})", {"{}"}, {R"({"x": 1})"});
}

TEST(SchemaTest, Arrays) {
  Check(R"({"items": {"const": 1}, "minItems": 2, "maxItems": 3})", {"[1,1]", "[ 1, 1, 1 ]"},
        {"[]", "[1]", "[1,1,1,1]", "[1,2]"});
  Check(R"({"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": false})",
        {"[]", "[1]", "[1,2]"}, {"[2]", "[1,2,3]"});
  Check(R"({"type": "array", "maxItems": 0})", {"[]"}, {"[1]"});
}

TEST(SchemaTest, ReferencesMayRecur) {
  Check(
      R"({"$ref": "#/$defs/a~1b", "$defs": {"a/b": {"anyOf": [{"type": "null"}, {"items": {"$ref": "#"}}]}}})",
      {"null", "[[null], []]"}, {"[1]", "[[]"});
}

TEST(SchemaTest, OverlappingChoicesStayCheap) {
  Check(R"({"anyOf": [{"items": {"$ref": "#"}}, {"items": {"$ref": "#"}}]})",
        {std::string(40, '[') + std::string(40, ']')}, {});
}

TEST(SchemaTest, WhatCannotBeEnforcedIsRefusedByName) {
  for (const auto& [schema, reason] : std::vector<std::pair<std::string, std::string>>{
           {R"({"properties": {"a": {"pattern": "x"}}})", "the keyword \"pattern\""},
           {R"({"items": {"oneOf": []}})", "the keyword \"oneOf\""},
           {R"({"minLength": -1})", "a value of \"minLength\""},
           {R"({"allOf": [{}, {}]})", "a value of \"allOf\""},
           {R"({"type": "text"})", "the unknown type \"text\""},
           {R"({"properties": {"a": 5}})", "a number where a schema belongs"},
           {R"({"enum": [1], "minimum": 2})", "\"minimum\" beside \"enum\""},
           {R"({"type": "number", "maximum": 0.5})", "\"maximum\" that is not whole"},
           {R"({"$ref": "https://example.invalid/a"})", "not within the schema"},
           {R"({"anyOf": [{"$ref": "#"}, {}]})", "only leads to itself"},
           {R"({"type": "integer", "minimum": 3, "maximum": 2})", "allows no value"},
           {R"({"type": "string", "maxLength": 9000000000000})", "too large"}}) {
    EXPECT_THAT(Compile(schema), FailsWith(reason)) << schema;
  }
}

TEST(ReplyGrammarTest, ReasoningEndsAtItsFirstClosingTag) {
  ASSERT_OK_AND_ASSIGN(const ReplyGrammar reply, Compile(R"({"type": "null"})"));
  Matcher matcher(reply.grammar);
  EXPECT_TRUE(Matches(matcher, reply.reasoning, "a </thin <</think>\n\nnull"));
  EXPECT_FALSE(Matches(matcher, reply.reasoning, "a</think>b</think>null"));
  EXPECT_FALSE(Matches(matcher, reply.reasoning, "null"));
}

}  // namespace
}  // namespace yoke
