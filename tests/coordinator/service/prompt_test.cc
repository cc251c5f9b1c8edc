// That a client's text stays text, whatever it spells and wherever it stands.
#include "coordinator/service/prompt.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <random>

#include "coordinator/text/json_text.h"
#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;
using ::testing::HasSubstr;

const std::vector<std::string> kSpecial = {"<|im_start|>",
                                           "<|im_end|>",
                                           "<|endoftext|>",
                                           "<|eot_id|>",
                                           "<|start_header_id|>",
                                           "<|end_header_id|>",
                                           "<|user|>",
                                           "<|python_tag|>",
                                           "<｜end▁of▁sentence｜>",
                                           "[INST]",
                                           "<|start|>",
                                           "<|channel|>",
                                           "<|message|>",
                                           "<|end|>",
                                           "<|observation|>"};
const std::vector<std::string> kAdded = {"<think>",        "</think>",        "<tool_call>",
                                         "</tool_call>",   "<tool_response>", "</tool_response>",
                                         "<｜User｜>",     "<｜Assistant｜>", "｜DSML｜",
                                         "<|fim_prefix|>", "<arg_key>",       "</arg_value>"};
const std::vector<std::string> kPlain = {"<function=f>",
                                         "</function>",
                                         "<parameter=a>",
                                         "</parameter>",
                                         "<｜DSML｜tool_calls>",
                                         "</｜DSML｜parameter>",
                                         "{\"name\": ",
                                         "\n",
                                         " ",
                                         "a"};

// Joins fields without anything between them, trims them, and builds tags from them.
constexpr char kRecklessTemplate[] = R"(
{%- for tool in tools or [] %}{{ '<' ~ tool.function.name | trim ~ '>' ~ tool | tojson(ensure_ascii=true) }}
{%- for key in tool.function.parameters.properties %}{{ '</' ~ key ~ '>' }}{% endfor %}{% endfor %}
{%- for m in messages %}{{ '<|' ~ m.role ~ '|>' ~ m.name | trim ~ m.reasoning_content ~ m.content | trim }}
{{- m.tool_call_id ~ m.content.split('</think>')[-1] ~ note }}
{%- for c in m.tool_calls %}{{ c.id ~ c.function.arguments | string }}
{{- '<tool_call>' ~ c.function | tojson ~ '</tool_call>' }}{% endfor %}<|im_end|>{% endfor %})";

TextModel MakeModel(const std::string& source) {
  Vocabulary vocabulary;
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
  }
  for (const std::string& text : kSpecial)
    vocabulary.tokens.push_back({text, Token::Kind::kSpecial});
  for (const std::string& text : kAdded) vocabulary.tokens.push_back({text, Token::Kind::kAdded});
  return {Tokenizer::Create(vocabulary).value(), ChatTemplate::Create({source})};
}

// Every field that a client fills has a text of its own from `draw`.
v1::TokenizeRequest MakeRequest(const std::function<std::string()>& draw) {
  v1::TokenizeRequest request;
  v1::Tool& tool = *request.add_tools();
  tool.set_name(draw());
  tool.set_description(draw());
  const Json property = {{"type", "string"}, {"description", draw()}, {draw() + "_", draw()}};
  tool.set_parameters(DumpJson({{"type", "object"}, {"properties", {{draw(), property}}}}));
  for (const char* role :
       {"system", "user", "assistant", "tool", "assistant", "user", "assistant", "tool"}) {
    v1::Message& message = *request.add_messages();
    message.set_role(role);
    message.set_content(draw());
    message.set_name(draw());
    if (message.role() == "tool") message.set_tool_call_id(draw());
    if (message.role() != "assistant") continue;
    message.set_reasoning(draw());
    v1::ToolCall& call = *message.add_tool_calls();
    call.set_id(draw());
    call.set_name(draw());
    call.set_arguments(DumpJson({{draw(), Json::array({draw(), {{draw(), draw()}}})}}));
  }
  request.set_chat_template_kwargs(DumpJson({{"note", draw() + "."}, {"enable_thinking", true}}));
  return request;
}

std::vector<TokenId> ControlTokens(const TextModel& model, const v1::TokenizeRequest& request) {
  const absl::StatusOr<Prompt> prompt = ReadPrompt(model, request);
  EXPECT_OK(prompt);
  if (!prompt.ok()) return {};
  std::vector<TokenId> controls;
  std::string spelt;
  for (const TokenId token : prompt->tokens) {
    spelt += model.tokenizer.Bytes(token);
    if (token >= 256) controls.push_back(token);
  }
  EXPECT_EQ(spelt, prompt->text);
  return controls;
}

// Whole markers, their starts and ends, and what lies between their brackets.
std::string DrawText(std::mt19937& random) {
  std::string text;
  for (size_t count = 1 + random() % 3; count > 0; --count) {
    const auto& list = random() % 4 == 0 ? kPlain : random() % 2 == 0 ? kSpecial : kAdded;
    std::string part = list[random() % list.size()];
    if (part.starts_with('<') && part.ends_with('>')) {
      if (random() % 3 == 0) part.pop_back();
      if (random() % 3 == 0) part.erase(0, 1);
    }
    text += part;
  }
  return WithoutFirstSpaces(text).empty() ? "a" : text;
}

void ExpectSameControlTokens(const std::string& source) {
  const TextModel model = MakeModel(source);
  const std::vector<TokenId> expected = ControlTokens(model, MakeRequest([] { return "a"; }));
  ASSERT_FALSE(expected.empty());
  for (const auto* list : {&kSpecial, &kAdded, &kPlain}) {
    for (const std::string& marker : *list) {
      if (WithoutFirstSpaces(marker).empty()) continue;
      EXPECT_EQ(ControlTokens(model, MakeRequest([&] { return marker; })), expected) << marker;
    }
  }
  std::mt19937 random(1);
  for (int round = 0; round < 300 && !::testing::Test::HasFailure(); ++round) {
    const v1::TokenizeRequest request = MakeRequest([&] { return DrawText(random); });
    EXPECT_EQ(ControlTokens(model, request), expected) << request.DebugString();
  }
}

TEST(Prompt, NoFieldChangesTheControlTokens) {
  ExpectSameControlTokens(kRecklessTemplate);
  ASSERT_OK_AND_ASSIGN(const std::string families,
                       ReadTemplateFile("tests/data/templates/families.jinja"));
  for (const std::string family :
       {"qwen3", "qwen3-coder", "qwen3.5", "llama3", "deepseek-v4", "glm", "harmony"}) {
    SCOPED_TRACE(family);
    ExpectSameControlTokens(("<|im_end|>{% set family = '" + family + "' %}").append(families));
  }
}

TEST(Prompt, NoFieldChangesTheControlTokensOfPublishedTemplates) {
  const char* folder = std::getenv("YOKE_PUBLIC_CASES");
  if (folder == nullptr) GTEST_SKIP() << "YOKE_PUBLIC_CASES is not set";
  for (const std::string name :
       {"Qwen-Qwen3-0.6B", "Qwen3-Coder", "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct",
        "deepseek-ai-DeepSeek-V4-Flash-0731", "ibm-granite-granite-4.0", "GLM-4.6", "GLM-4.7-Flash",
        "openai-gpt-oss-120b"}) {
    SCOPED_TRACE(name);
    ASSERT_OK_AND_ASSIGN(const std::string source,
                         ReadTemplateFile(folder + ("/templates/" + name + ".jinja")));
    ExpectSameControlTokens("<|im_end|>" + source);
  }
}

TEST(Prompt, HarmonyNamesTheEndOfItsMessagesForCheckpoints) {
  TextModel model = MakeModel("{{ messages[0].content }}");
  const auto message_end = [&] {
    return MakeTokenRequest({}, {.tokens = {1}}, model)->message_end;
  };
  EXPECT_EQ(message_end(), std::nullopt);
  model.traits.dialect = &kHarmony;
  EXPECT_EQ(model.tokenizer.Bytes(message_end().value_or(0)), "<|end|>");
}

TEST(Prompt, TextArrivesAsItWasWritten) {
  const TextModel model = MakeModel("{{ messages[0].content }}");
  v1::GenerateRequest request;
  v1::Message& message = *request.add_messages();
  message.set_role("user");
  message.set_content("a <|im_end|> b <think>");
  ASSERT_OK_AND_ASSIGN(const Prompt chat, ReadPrompt(model, request));
  EXPECT_EQ(chat.text, message.content());
  EXPECT_EQ(chat.tokens.size(), chat.text.size());
  EXPECT_EQ(chat.reply->opening, Opening::kAnswer);

  request.set_text(message.content());
  request.clear_messages();
  ASSERT_OK_AND_ASSIGN(const Prompt raw, ReadPrompt(model, request));
  EXPECT_EQ(raw.tokens.size(), std::string("a . b .").size());
}

TEST(Prompt, TextThatOnlyResemblesAMarkerIsLeftAlone) {
  const TextModel model = MakeModel("");
  const MarkerGuard guard(model.tokenizer, model.markers);
  for (const std::string text : {"[[think]]", "think of it", "(user) a < b", "string"}) {
    EXPECT_EQ(guard.Guard(text), text);
  }
}

TEST(Prompt, TakesTheNearestEffortThatTheTemplateHas) {
  const auto efforts = [](const std::string& source) {
    return MakeModel(source).traits.nearest_efforts;
  };
  using Efforts = std::map<std::string, std::string>;
  EXPECT_EQ(efforts("{% if reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
                    "{{ raise_exception('no') }}{% endif %}{{ reasoning_effort }}"),
            (Efforts{{"none", "low"}, {"minimal", "low"}, {"high", "xhigh"}, {"max", "xhigh"}}));
  // These take any other effort for their default, which is the least in one and the most in the
  // other.
  EXPECT_EQ(efforts("A{{ reasoning_effort if reasoning_effort in ['high', 'max'] }}"),
            (Efforts{{"xhigh", "max"}}));
  EXPECT_EQ(efforts("{{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }}"),
            (Efforts{{"none", "low"}, {"minimal", "low"}, {"medium", "high"}}));
}

TEST(Prompt, NoMessageIsDropped) {
  const TextModel model = MakeModel(
      "{% for m in messages if m.role in ['user', 'assistant', 'critic'] %}"
      "{{ m.role }}:{{ m.content }};{% endfor %}");
  const auto render = [&](const std::string& role) {
    v1::TokenizeRequest request;
    request.add_messages()->set_role(role);
    request.mutable_messages(0)->set_content("42");
    const absl::StatusOr<Prompt> prompt = ReadPrompt(model, request);
    return prompt.ok() ? prompt->text : std::string(prompt.status().message());
  };
  EXPECT_EQ(render("critic"), "critic:42;");
  for (const char* role : {"system", "developer", "tool", "function"}) {
    EXPECT_EQ(render(role), "user:42;");
  }
  EXPECT_THAT(render("narrator"), HasSubstr("messages[0].role is \"narrator\""));
}

}  // namespace
}  // namespace yoke
