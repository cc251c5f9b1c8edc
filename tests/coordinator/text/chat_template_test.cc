// What only Yoke promises. test_templates.py holds the language to Jinja2's behaviour.
#include "coordinator/text/chat_template.h"

#include <nlohmann/json.hpp>

#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using testing::FailsWith;
using Json = nlohmann::ordered_json;

absl::StatusOr<std::string> Render(const std::string& text,
                                   const Json& variables = Json::object()) {
  ASSIGN_OR_RETURN(const ChatTemplate chat, ChatTemplate::Create({text}));
  return chat.Render(variables);
}

std::string Times(int count, const std::string& text) {
  std::string repeated;
  for (int i = 0; i < count; ++i) repeated += text;
  return repeated;
}

// Sets `ns.v` to `first`, and then `count` times to `next`.
std::string Iterated(const std::string& first, int count, const std::string& next) {
  return "{% set ns = namespace(v=" + first + ") %}{% for i in range(" + std::to_string(count) +
         ") %}{% set ns.v = " + next + " %}{% endfor %}";
}

TEST(ChatTemplate, HasDefaultsThatVariablesOverride) {
  ASSERT_OK_AND_ASSIGN(
      const ChatTemplate chat,
      ChatTemplate::Create({.text = "{{ bos_token }}{{ tools }}{{ add_generation_prompt }}",
                            .tool_use_text = "{{ tools }}",
                            .special_tokens = {{"bos_token", "<s>"}}}));
  EXPECT_EQ(*chat.Render(Json::object()), "<s>NoneTrue");
  EXPECT_EQ(*chat.Render({{"bos_token", "!"}, {"add_generation_prompt", false}}), "!NoneFalse");
  EXPECT_EQ(*chat.Render({{"tools", {1, 2}}}), "[1, 2]");
}

TEST(ChatTemplate, ErrorsGiveTheLineAndTheReason) {
  EXPECT_THAT(Render("a\n{{ raise_exception('Roles must alternate') }}"),
              FailsWith("failed at line 2: Roles must alternate"));
  EXPECT_THAT(Render("\n\n{{ user.name }}"), FailsWith("line 3: 'user' is undefined"));
  EXPECT_THAT(Render("{% if x %}\n{% endfor %}"),
              FailsWith("invalid at line 2: unexpected tag 'endfor'"));
  EXPECT_THAT(Render("{% for x in y %}"), FailsWith("expected 'endfor', but found the end"));
  EXPECT_THAT(Render("{{ 1 | novel }}"), FailsWith("no filter named 'novel'"));
  EXPECT_THAT(Render("{{ 2 ** 63 }}"), FailsWith("overflows"));
}

TEST(ChatTemplate, RepairsTextThatIsNotUtf8) {
  EXPECT_EQ(*Render("\xFF{{ a }}", {{"a", "\xC3"}}), "��");
}

TEST(ChatTemplate, BoundsTime) {
  const std::string hundred_thousand = "{% for i in range(100000) %}";
  for (const std::string& text : {
           Times(2, hundred_thousand) + Times(2, "{% endfor %}"),
           Iterated("[]", 60, "[ns.v, ns.v]") + "{{ ns.v == ns.v }}",
           Iterated("['a' * 999]", 60, "[ns.v, ns.v]") + "{{ ns.v }}",
           "{% set s = 'a' * 9000000 %}" + hundred_thousand + "{{ 'ab' in s }}{% endfor %}",
           std::string("{{ range(100000) | unique | list }}"),
           std::string("{{ 1 ** 999999999999 }}"),
       }) {
    EXPECT_THAT(Render(text), FailsWith("steps")) << text;
  }
}

TEST(ChatTemplate, BoundsMemory) {
  for (const std::string& text : std::vector<std::string>{
           Iterated("'a'", 60, "ns.v ~ ns.v"),
           Iterated("[1]", 60, "ns.v + ns.v"),
           "{{ 'a' * 9000000000000000000 }}",
           "{{ [1, 2] * 9000000000000000000 }}",
           "{{ ('a' * 100000).replace('a', 'b' * 100000) }}",
           "{{ ('a' * 9000000) | list }}",
           "{{ '%2000000000s' % 1 }}",
           "{{ [[1]] | tojson(indent=9000000000000) }}",
           "{% for i in range(100000) %}{{ 'a' | center(9000) }}{% endfor %}",
       }) {
    EXPECT_THAT(Render(text), FailsWith("MiB")) << text;
  }
}

TEST(ChatTemplate, BoundsDepth) {
  for (const std::string& text : std::vector<std::string>{
           "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
           Iterated("[]", 100000, "[ns.v]"),
           Iterated("[]", 100000, "[ns.v.copy]"),
           "{{ " + Times(50000, "(") + "1" + Times(50000, ")") + " }}",
           "{{ " + Times(50000, "-") + "1 }}",
           "{{ " + Times(50000, "not ") + "1 }}",
           "{{ a" + Times(50000, ".b") + " }}",
           Times(50000, "{% if 1 %}"),
           "{{ ('[' * 50000) | from_json }}",
       }) {
    EXPECT_THAT(Render(text), FailsWith("deep")) << text.substr(0, 80);
  }
  Json variables = Json::object();
  variables["a"] = Json::parse(Times(50000, "[") + Times(50000, "]"));
  EXPECT_THAT(Render("", variables), FailsWith("deep"));
}

TEST(ChatTemplate, FreesCyclesAndLongChains) {
  EXPECT_EQ(*Render(Iterated("0", 100000, "namespace(rest=ns.v, head=ns)") + "done"), "done");
}

TEST(ChatTemplate, AllowsALongConversationToBeBuiltByAppending) {
  const Json messages(2000, Json(std::string(1000, 'a')));
  ASSERT_OK_AND_ASSIGN(
      const std::string text,
      Render(Iterated("''", 2000, "ns.v + messages[i]") + "{{ ns.v }}", {{"messages", messages}}));
  EXPECT_EQ(text.size(), 2'000'000);
}

}  // namespace
}  // namespace yoke
