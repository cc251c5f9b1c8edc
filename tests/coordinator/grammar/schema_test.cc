#include <algorithm>
#include <nlohmann/json.hpp>
#include <random>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "tests/coordinator/grammar/forms.h"
#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

using Json = nlohmann::ordered_json;

// The validator must pass what the grammar is expected to.
void Check(const std::string& schema, const Texts& good, const Texts& bad) {
  ExpectTexts({.answer_schema = schema}, good, bad);
  ASSERT_OK_AND_ASSIGN(const auto form, Compile({.answer_schema = schema}));
  for (const std::string& text : good) EXPECT_OK(form->CheckAnswer(text)) << text;
}

std::string Xs(int count) { return '"' + std::string(count, 'x') + '"'; }
Json Reference(const std::string& name) { return {{"$ref", "#/$defs/" + name}}; }

TEST(SchemaTest, AnyValueInAnySpelling) {
  Check(
      "{}",
      {"0", "-0", "-0.5e-10", "1E+05", "25e3", "123456789012345678901234567890", "[]", "true\n",
       "[1 , [true,null], { }]", "{\r\n\t\"a\" : {\"b\":\"\\/\"}\n\n}"},
      {"", "01", "066", "1.", "-", "[1,]", "{,}", "{\"a\"}", "{\"a\":1,}", "nul", "[1]]", "1e999"});
}

TEST(SchemaTest, StringsAreWellFormedAndCountCharacters) {
  Check(R"({"type": "string", "minLength": 1, "maxLength": 2})",
        {R"("a")", R"("é😀")", R"("\n\u00e9")", R"("\ud83d\ude00x")"},
        {R"("")", R"("abc")", "\"\n\"", R"("\x")", R"("\ud83d")", R"("\ude00")", "\"\xC3\"",
         "\"\xC0\x80\"", "\"\xED\xA0\x80\""});
  Check(R"({"type": "string", "pattern": "^.$"})", {R"("é")", R"("\u00e9")", R"("\"")"},
        {"\"\xE0\x80\x80\"", "\"\xED\xA0\x80\""});
}

TEST(SchemaTest, LengthsAreExactAcrossTokens) {
  for (const auto& [min, max] :
       {std::pair(0, 16), {3, 17}, {18, 20}, {21, 21}, {5, 45}, {30, 1'000'000}}) {
    Texts good, bad;
    for (int count = 0; count < 50; ++count)
      (count >= min && count <= max ? good : bad).push_back(Xs(count));
    Check(Json{{"type", "string"}, {"minLength", min}, {"maxLength", max}}.dump(), good, bad);
  }
  Check(R"({"type": "string", "minLength": 1000000})", {}, {Xs(100)});
}

TEST(SchemaTest, NumbersKeepTheirBounds) {
  for (const auto& [low, high] :
       {std::pair(-120.0, -7.0), {-10, 0}, {-1.5, 0.5}, {0, 9}, {17, 213.5}}) {
    for (const bool open : {false, true}) {
      for (const std::string type : {"integer", "number"}) {
        Texts good, bad;
        for (int halves = -250; halves <= 450; ++halves) {
          const double value = halves / 2.0;
          const bool within = open ? value > low && value < high : value >= low && value <= high;
          Texts& texts = within && (halves % 2 == 0 || type == "number") ? good : bad;
          texts.push_back(absl::StrCat(value));
          if (type == "integer" || halves == 0 || halves % 3 != 0) continue;
          texts.insert(texts.end(),
                       {absl::StrFormat("%.2f", value), absl::StrFormat("%.3e", value)});
        }
        Check(Json{{"type", type},
                   {open ? "exclusiveMinimum" : "minimum", low},
                   {open ? "exclusiveMaximum" : "maximum", high}}
                  .dump(),
              good, bad);
      }
    }
  }
  Check(R"({"type": "number", "exclusiveMinimum": 0, "maximum": 1})", {"1e-5", "0.001", "1.0"},
        {"0.0", "2e0"});
  Check(R"({"type": "integer", "minimum": 0, "maximum": 18446744073709551615, "format": "uint64"})",
        {"18446744073709551615"}, {"18446744073709551616", "-1"});
  Check(R"({"type": "integer", "minimum": 1, "exclusiveMinimum": true})", {"2", "2.0"},
        {"1", "1.0", "2.5"});
}

TEST(SchemaTest, Multiples) {
  Check(R"({"type": "integer", "multipleOf": 7})", {"0", "-14", "7000007"}, {"8", "07"});
  Check(R"({"type": "number", "multipleOf": 0.1, "minimum": 0, "maximum": 1})",
        {"0.3", "0.70", "1.0"}, {"0.35", "1.1"});
}

TEST(SchemaTest, PatternsAndFormats) {
  Check(R"({"type": "string", "pattern": "^(ab|c){2,}(-\\d+)?$"})", {R"("abc")", R"("cabab-12")"},
        {R"("c")", R"("cc1")", R"("cc-")"});
  Check(R"({"type": "string", "pattern": "b\\.c"})", {R"("a\"b.c\n")"}, {R"("abxc")"});
  Check(R"({"type": "string", "pattern": "^[\\w-.]+$", "maxLength": 3})", {R"("a-.")"},
        {Xs(4), Xs(0)});
  Check(R"({"type": "string", "pattern": "^\\p{Lu}\\p{L}*$"})", {R"("Émile")"}, {R"("a")"});
  Check(R"({"type": "string", "format": "date"})", {R"("2024-02-29")"},
        {R"("2023-02-29")", R"("2024-04-31")"});
  Check(R"({"type": "string", "format": "date-time"})",
        {R"("2024-01-02T03:04:05")", R"("2024-01-02T03:04:05.678+01:00")"}, {R"("2024-01-02")"});
  Check(R"({"type": "string", "format": "uri"})", {R"("https://example.org/é?a=1")"}, {Xs(3)});
  Check(R"({"type": "string", "format": "time", "pattern": "^\\d\\d:\\d\\d$"})", {R"("12:30")"},
        {});
  Check(R"({"type": "string", "format": "path", "example": 1})", {Xs(3)}, {"1"});
}

TEST(SchemaTest, WordsAndAddressesMayBeInternational) {
  Check(R"({"type": "string", "pattern": "^\\w+$"})", {R"("Köln")", R"("K\u00f6ln")", R"("東京")"},
        {R"("a b")", R"("😀")"});
  Check(R"({"type": "string", "pattern": "^[^\\W\\d]\\W[^\\w]$"})", {R"("a--")"}, {R"("1--")"});
  Check(R"({"type": "string", "format": "email"})", {R"("jörg@müller-x.de")"}, {R"("jörg")"});
}

TEST(SchemaTest, PydanticsFormats) {
  Check(R"({"type": "string", "format": "ipv6"})",
        {R"("::")", R"("::1")", R"("fe80::1%eth0")", R"("::ffff:1.2.3.4")", R"("2001:db8::8:2")",
         R"("1:2:3:4:5:6:7:8")", R"("1::")"},
        {R"("hello")", R"("1::2::3")", R"("1:2:3:4:5:6:7")"});
  Check(R"({"type": "string", "format": "uuid4"})", {R"("123e4567-e89b-42d3-a456-426614174000")"},
        {R"("hello")", R"("123e4567-e89b-12d3-a456-426614174000")"});
}

TEST(SchemaTest, ConstantsHaveSeveralSpellings) {
  Check(R"({"enum": ["é/", 2.5, 3, -0.00001, 0]})",
        {R"("\u00e9\/")", R"("\u00E9/")", R"("é\/")", "2.50", "2.5e0", "3.0", "-0.00001", "0.0"},
        {"2.51", "2", "30", "-3"});
  Check(R"({"enum": [{"a": 1, "b": [{}, 2]}, {}]})", {"{\n \"b\": [{}, 2],\n \"a\": 1\n}", "{ }"},
        {R"({"a": 1})", R"({"b": [2, {}], "a": 1})"});
}

TEST(SchemaTest, PropertiesComeOnceInAnyOrder) {
  Check(
      R"({"properties": {"a": {"type": "null"}, "b": {"enum": [1, 12, "é"]}, "c": true, "d": false},
            "required": ["b"], "additionalProperties": false})",
      {R"({"b":1})", R"({ "a": null, "b": 12, "c": [] })", R"({"c": 0, "b": "\u00e9", "a": null})"},
      {"{}", R"({"a":null})", R"({,"b":1})", R"({"b":1,})", R"({"b":2})", R"({"b":1,"d":1})",
       R"({"b":1,"b":1})", R"({"b":1,"c":1,"c":1})", R"({"b":1,"e":1})"});
}

TEST(SchemaTest, WideObjectsStillHaveEveryRequiredProperty) {
  std::mt19937 random(1);
  for (const int count : {10, 14, 120}) {
    Json schema;
    Texts members;
    for (int i = 0; i < count; ++i) {
      schema["properties"][absl::StrCat("p", i)] = {{"const", i}};
      schema["required"].push_back(absl::StrCat("p", i));
      members.push_back(absl::StrFormat("\"p%d\": %d", i, i));
    }
    const auto object = [&] { return "{" + absl::StrJoin(members, ", ") + "}"; };
    std::ranges::shuffle(members, random);
    const std::string all = object();
    members.back() = members.front();
    const std::string repeated = object();
    members.pop_back();
    Check(schema.dump(), {all}, {repeated, object()});
  }
}

TEST(SchemaTest, AKeyCannotStartAsOnlyAWrittenOneDoes) {
  Json schema = {{"additionalProperties", false}};
  for (const char* name : {"ab", "abc", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k"}) {
    schema["properties"][name] = true;
    schema["required"].push_back(name);
  }
  const auto can_start = [&](std::string_view text) {
    return Write(*Compile({schema.dump()}).value()->masks.NewSample({}), text);
  };
  EXPECT_TRUE(can_start(R"({"ab": {"abc": "\"}"}, "abc")"));
  EXPECT_TRUE(can_start(R"({"abc": 1, "ab")"));
  EXPECT_FALSE(can_start(R"({"abc": 1, "abc)"));
  EXPECT_FALSE(can_start(R"({"abc": [1, {}], "ab": "\\", "a)"));
}

TEST(SchemaTest, UnlistedProperties) {
  const std::string nested = R"({"b": {"c": []}, "c": 1, "d": 1, "a": 1})";
  const std::string needs_a = R"({"type": "object", "required": ["a"]})";
  ExpectTexts({.answer_schema = needs_a, .shows_answer_names = true}, {nested}, {R"({"b": 1})"});
  Check(needs_a, {}, {R"({"b": {}, "a": 1})"});
  Check(R"({"properties": {"a": {"type": "integer"}}, "required": ["a"]})",
        {R"({"why": "x", "a": 1})", R"({"b":1,"c":1,"a":1,"d":1})"},
        {R"({"b":1,"c":1,"d":1,"a":1})"});
  Check(R"({"properties": {"name": {"type": "null"}, "x": {"const": 1}}, "required": ["x"]})",
        {R"({"x":1,"nam":1,"names":2,"":3,"é":4,"\u4e2d":5,"name":null})"},
        {R"({"x":1,"name":1})", R"({"y":1})"});
  Check(
      R"({"properties": {"x": {"const": 1}}, "required": ["x"], "additionalProperties": {"type": "null"}})",
      {R"({"xx":null,"x":1})"}, {R"({"xx":null})", R"({"x":null})"});
  Check(R"({"type": "object", "additionalProperties": false})", {"{}"}, {R"({"x": 1})"});
  Check(R"({"type": "object", "propertyNames": {"enum": ["a"]}, "minProperties": 1})",
        {R"({"a": 1})"}, {"{}", R"({"b": 1})"});
  Check(
      R"({"type": "object", "patternProperties": {"^x": {"const": 1}}, "additionalProperties": false})",
      {R"({"xy": 1})"}, {R"({"y": 1})", R"({"x": 2})"});
}

TEST(SchemaTest, Arrays) {
  Check(R"({"items": {"const": 1}, "minItems": 2, "maxItems": 3})", {"[1,1]", "[ 1, 1, 1 ]"},
        {"[]", "[1]", "[1,1,1,1]", "[1,2]"});
  for (const char* schema :
       {R"({"type": "array", "prefixItems": [{"const": 1}, {"const": 2}], "items": false})",
        R"({"type": "array", "items": [{"const": 1}, {"const": 2}], "additionalItems": false})"}) {
    Check(schema, {"[]", "[1]", "[1,2]"}, {"[2]", "[1,2,3]"});
  }
  Check(R"({"type": "array", "maxItems": 0})", {"[]"}, {"[1]"});
}

TEST(SchemaTest, Combinations) {
  Check(R"({"allOf": [{"properties": {"a": {"type": "string"}}, "required": ["a"]},
                      {"properties": {"b": {"type": "null"}, "a": {"maxLength": 1}}}]})",
        {R"({"b": null, "a": "x"})"}, {R"({"b": null})", R"({"a": "xx"})", R"({"a": "", "b": 1})"});
  Check(
      R"({"properties": {"a": {}, "b": {}}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]})",
      {R"({"b": 1})"}, {"{}"});
  Check(R"({"type": "string", "enum": ["a", "bb", 1], "maxLength": 1, "nullable": true})",
        {"null", R"("a")"}, {R"("bb")", "1"});
  Check(R"({"anyOf": [{"not": {}}, {"type": "null"}]})", {"null"}, {"1"});
  Check(R"({"const": {"a": [1, 2]}})", {R"({"a":[1,2]})", R"({"a": [1, 2]})"}, {"{}"});
}

TEST(SchemaTest, References) {
  Check(
      R"({"$ref": "#/$defs/a~1b%20", "$defs": {"a/b ": {"anyOf": [{"type": "null"}, {"items": {"$ref": "#"}}]}}})",
      {"null", "[[null], []]"}, {"[1]", "[[]"});
  Check(R"({"$id": "Node", "items": {"anyOf": [{"$ref": "Node"}, {"$ref": "#one"}]},
            "$defs": {"a": {"$anchor": "one", "const": 1}}})",
        {"[[1]]"}, {"[2]"});
}

TEST(SchemaTest, ABundledSchemaRefersToItsOwnDefinitions) {
  Check(R"({"$ref": "./b.json", "$defs": {"x": {"const": 1},
            "b": {"$id": "https://example.org/b.json", "$ref": "#/$defs/x", "$defs": {"x": {"const": 2.0}}}}})",
        {"2", "2.0"}, {"1"});
}

TEST(SchemaTest, NoBranchOfAUnionIsLost) {
  Json tree = Reference("e");
  Json& branches = tree["$defs"]["e"]["anyOf"] = Json::array({{{"type", "integer"}}});
  for (const char* op : {"add", "sub", "mul", "div", "pow", "mod", "min", "max"}) {
    branches.push_back(
        {{"properties",
          {{"left", Reference("e")}, {"op", {{"const", op}}}, {"right", Reference("e")}}},
         {"required", {"left", "op", "right"}}});
  }
  std::string text = "1";
  for (int i = 0; i < 20; ++i)
    text = absl::StrFormat(R"({"left": %s, "op": "add", "right": 2})", text);
  Check(tree.dump(), {text}, {R"({"left": 1, "op": "xor", "right": 2})"});

  Json constants;
  for (int i = 0; i < 5000; ++i)
    constants["anyOf"].push_back({{"const", absl::StrFormat("c%04d", i)}});
  Check(constants.dump(), {R"("c4500")"}, {R"("c5000")"});
}

TEST(SchemaTest, OverlappingChoicesStayCheap) {
  const std::string schema = R"({"anyOf": [{"items": {"$ref": "#"}, "type": "array"},
                                           {"items": {"$ref": "#"}, "type": "array", "maxItems": 9}]})";
  Check(schema, {std::string(60, '[') + std::string(60, ']')}, {});
  EXPECT_THAT(
      Compile({schema}).value()->CheckAnswer(std::string(60, '[') + "1" + std::string(60, ']')),
      FailsWith("anyOf"));
}

TEST(SchemaTest, ASchemaTooLargeForAGrammarIsLeftToTheValidator) {
  Json schema = Reference("d0");
  Json::object_t definitions;
  constexpr int kCount = 6000;
  for (int i = 0; i < kCount; ++i) {
    const Json properties = {{absl::StrCat("p", i), {{"const", i}}},
                             {"next", Reference(absl::StrCat("d", (i + 1) % kCount))}};
    definitions.emplace_back(absl::StrCat("d", i), Json{{"properties", properties}});
  }
  schema["$defs"] = std::move(definitions);
  Check(schema.dump(), {R"({"next": {"p1": 1}, "p0": 0})"}, {R"({"p0": 1})"});
}

TEST(SchemaTest, SenselessSchemasAreRefusedByName) {
  for (const auto& [schema, reason] : std::vector<std::pair<std::string, std::string>>{
           {R"({"properties": {"a": {"pattern": "(x"}}})", "the pattern \"(x\""},
           {R"({"minLength": -1})", "a value of \"minLength\""},
           {R"({"type": "text"})", "the unknown type \"text\""},
           {R"({"properties": {"a": 5}})", "a number where a schema belongs"},
           {R"({"$ref": "https://example.invalid/a"})", "not within the schema"},
           {R"({"anyOf": [{"$ref": "#"}, {}]})", "only leads to itself"},
           {R"({"type": "integer", "minimum": 3, "maximum": 2})", "allows no value"},
           {R"({"properties": {"a": {"$ref": "#"}}, "required": ["a"]})", "allows no value"}}) {
    EXPECT_THAT(Compile({schema}), FailsWith(reason)) << schema;
  }
}

}  // namespace
}  // namespace yoke::testing
