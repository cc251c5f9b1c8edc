#include "coordinator/grammar/validator.h"

#include <nlohmann/json.hpp>

#include "tests/support/status_matchers.h"

namespace yoke::testing {
namespace {

absl::Status Check(const std::string& schema, const std::string& value) {
  ASSIGN_OR_RETURN(const auto document, SchemaDocument::Read(schema, "it"));
  return Validate(document->root(), nlohmann::ordered_json::parse(value));
}

struct Case {
  std::string keyword, schema, good, bad;
};

TEST(ValidatorTest, NamesEachKeyword) {
  for (
      const auto& [keyword, schema, good, bad] : std::vector<Case>{
          {"type", R"({"type": "integer"})", "1.0", "1.5"},
          {"const", R"({"const": {"a": 1, "b": [2]}})", R"({"b": [2.0], "a": 1})",
           R"({"a": 1, "b": 2})"},
          {"enum", R"({"enum": [0, null]})", "null", "false"},
          {"maximum", R"({"maximum": 9007199254740992})", "9007199254740992", "9007199254740993"},
          {"exclusiveMinimum", R"({"minimum": 1, "exclusiveMinimum": 1})", "1.1", "1"},
          {"multipleOf", R"({"multipleOf": 0.01})", "19.99", "19.995"},
          {"maxLength", R"({"maxLength": 1})", R"("😀")", R"("ab")"},
          {"pattern", R"({"pattern": "^(?!ab)(.)\\1$"})", R"("aa")", R"("aa\n")"},
          {"format", R"({"format": "ipv4"})", R"("10.0.0.255")", R"("10.0.0.256")"},
          {"uniqueItems", R"({"uniqueItems": true})", R"([[1, 2], [2, 1], "1", 1])", "[1, 2, 1.0]"},
          {"items", R"({"prefixItems": [{}], "items": false})", "[1]", "[1, 2]"},
          {"contains", R"({"contains": {"const": 1}})", "[2, 1]", "[2]"},
          {"maxContains", R"({"contains": {"const": 1}, "maxContains": 1})", "[1]", "[1, 1]"},
          {"required", R"({"required": ["a"]})", R"({"a": 1})", "{}"},
          {"maxProperties", R"({"maxProperties": 0})", "{}", R"({"a": 1})"},
          {"propertyNames", R"({"propertyNames": {"$ref": "#/a"}, "a": {"maxLength": 1}})",
           R"({"a": 1})", R"({"a": 1, "bb": 1})"},
          {"additionalProperties",
           R"({"patternProperties": {"a": {}}, "additionalProperties": false})", R"({"ba": 1})",
           R"({"b": 1})"},
          {"unevaluatedProperties",
           R"({"anyOf": [{"properties": {"a": {"const": 1}}}, {}], "unevaluatedProperties": false})",
           R"({"a": 1})", R"({"a": 2})"},
          {"unevaluatedItems", R"({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": false})",
           "[1]", "[1, 2]"},
          {"dependencies", R"({"dependencies": {"a": ["b"]}})", R"({"b": 1})", R"({"a": 1})"},
          {"dependentRequired", R"({"dependentRequired": {"a": ["b"]}})", "{}", R"({"a": 1})"},
          {"oneOf", R"({"oneOf": [{"minimum": 1}, {"maximum": 2}]})", "3", "2"},
          {"not", R"({"not": {"const": 1}})", "2", "1"},
          {"else", R"({"if": {"const": 1}, "else": false})", "1", "2"}}) {
    EXPECT_OK(Check(schema, good)) << schema;
    const absl::Status status = Check(schema, bad);
    EXPECT_TRUE(absl::IsAborted(status)) << schema;
    EXPECT_THAT(status, FailsWith('"' + keyword + '"')) << schema;
  }
}

TEST(ValidatorTest, NamesThePathAndLooksIntoAUnion) {
  const std::string schema =
      R"({"items": {"properties": {"a/b": {"anyOf": [{"type": "array", "uniqueItems": true}, {"type": "null"}]}}}})";
  EXPECT_THAT(Check(schema, R"([{}, {"a/b": [1, 1]}])"),
              FailsWith(R"("uniqueItems" at "/1/a~1b")"));
}

}  // namespace
}  // namespace yoke::testing
