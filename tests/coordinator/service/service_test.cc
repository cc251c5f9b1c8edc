// The service over an engine whose tokens the test chooses. tests/e2e covers the transports.
#include "coordinator/service/service.h"

#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/status_matchers.h"

namespace yoke {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// The tokens below these are the bytes.
constexpr TokenId kBegin = 256;
constexpr TokenId kEnd = 257;  // Not marked as special.
constexpr TokenId kEndThink = 258;
constexpr RequestId kId = 7;
constexpr std::chrono::milliseconds kNow(0);

TextModel MakeTextModel() {
  Vocabulary vocabulary{.split_patterns = {R"(\S+)"}, .prefix = {kBegin}, .end_ids = {kEnd}};
  for (int byte = 0; byte < 256; ++byte) {
    vocabulary.tokens.push_back({std::string(1, static_cast<char>(byte)), Token::Kind::kMerged});
  }
  vocabulary.tokens.push_back({"<s>", Token::Kind::kSpecial});
  vocabulary.tokens.push_back({"</s>", Token::Kind::kAdded});
  vocabulary.tokens.push_back({"</think>", Token::Kind::kSpecial});
  return {Tokenizer::Create(vocabulary).value(),
          ChatTemplate::Create({"{% for m in messages %}{% if m.content == 'bad' %}"
                                "{{ raise_exception('no tools here') }}{% endif %}"
                                "{{ m.name }}/{{ m.role }}:{{ m.content }}{% endfor %}{{ mood }}"
                                "{{ '<think>' if enable_thinking }}"})};
}

v1::Plan MakePlan() {
  v1::Plan plan;
  plan.set_context(4096);
  plan.add_ranks()->mutable_vocabulary()->set_end(1024);
  return plan;
}

struct ScriptedEngine : Engine {
  absl::Status WaitUntilReady() override { return absl::OkStatus(); }
  absl::StatusOr<RequestId> Submit(TokenRequest submitted, TokenSink given) override {
    request = std::move(submitted);
    sink = std::move(given);
    return kId;
  }
  void Cancel(RequestId id) override { cancelled.push_back(id); }
  EngineStatus status() const override { return {}; }
  void Stop() override {}

  TokenRequest request;
  TokenSink sink;
  std::vector<RequestId> cancelled;
};

std::vector<ScoredToken> Spell(const std::string& bytes) {
  std::vector<ScoredToken> tokens;
  for (const char byte : bytes) tokens.push_back({static_cast<uint8_t>(byte), -1});
  return tokens;
}

class ServiceTest : public ::testing::Test {
 protected:
  ServiceTest() {
    service_.SetReady(0, std::make_shared<Frontend>(MakeTextModel()), MakePlan(), engine_);
    request_.set_text("ab");
  }

  void Start() { generation_ = service_.Generate(request_).value(); }

  v1::GenerateResponse Feed(TokenUpdate update) {
    engine_->sink(std::move(update));
    return generation_->Next(kNow).value().value_or(v1::GenerateResponse());
  }

  std::shared_ptr<ScriptedEngine> engine_ = std::make_shared<ScriptedEngine>();
  Service service_{"tiny"};
  v1::GenerateRequest request_;
  std::unique_ptr<Generation> generation_;
};

TEST_F(ServiceTest, OnlyTextGetsTheBeginningToken) {
  Start();
  EXPECT_THAT(engine_->request.prompt, ElementsAre(kBegin, 'a', 'b'));

  request_.clear_text();
  request_.add_token_ids('c');
  Start();
  EXPECT_THAT(engine_->request.prompt, ElementsAre('c'));

  request_.clear_token_ids();
  request_.add_messages()->set_role("user");
  Start();
  EXPECT_THAT(engine_->request.prompt, ElementsAre('/', 'u', 's', 'e', 'r', ':'));
}

TEST_F(ServiceTest, TheTemplateSeesNamesAndKwargsButKeepsItsMessages) {
  v1::TokenizeRequest request;
  v1::Message& message = *request.add_messages();
  message.set_name("n");
  message.set_role("developer");
  message.set_content("{{ mood }}");
  request.set_chat_template_kwargs(R"({"mood": "!", "messages": []})");
  ASSERT_OK_AND_ASSIGN(const v1::TokenizeResponse response, service_.Tokenize(request));
  EXPECT_EQ(response.text(), "n/system:{{ mood }}!");

  message.set_content("bad");
  EXPECT_THAT(service_.Tokenize(request), FailsWith("no tools here"));
}

TEST_F(ServiceTest, AStopStringCutsTheSameHoweverTokensArrive) {
  const std::string reply = "a→a→→b→cd";
  request_.add_stop("→b→");
  for (size_t cut = 0; cut <= reply.size(); ++cut) {
    engine_->cancelled.clear();
    Start();
    v1::GenerateResponse last = Feed({.tokens = Spell(reply.substr(0, cut))});
    std::string text = last.text();
    int tokens = last.token_ids_size();
    if (!generation_->finished()) {
      last = Feed({.tokens = Spell(reply.substr(cut))});
      text += last.text();
      tokens += last.token_ids_size();
    }
    EXPECT_EQ(text, "a→a→") << cut;
    EXPECT_EQ(tokens, reply.find('c')) << cut;
    EXPECT_EQ(last.usage().completion_tokens(), tokens) << cut;
    EXPECT_EQ(last.finish_reason(), v1::FINISH_REASON_STOP_STRING) << cut;
    EXPECT_THAT(engine_->cancelled, ElementsAre(kId)) << cut;
  }
}

TEST_F(ServiceTest, AnEndTokenCountsButIsNeverText) {
  Start();
  EXPECT_THAT(engine_->request.stop_tokens, ElementsAre(kEnd));
  EXPECT_EQ(Feed({.tokens = Spell("x\xE2")}).text(), "x");
  const v1::GenerateResponse last = Feed({.tokens = {{kEnd}}, .ending = Ending::kStopToken});
  EXPECT_EQ(last.text(), "\uFFFD");
  EXPECT_THAT(last.token_ids(), ElementsAre(kEnd));
  EXPECT_EQ(last.usage().completion_tokens(), 3);
  EXPECT_EQ(last.finish_reason(), v1::FINISH_REASON_END_TOKEN);
  generation_.reset();
  EXPECT_THAT(engine_->cancelled, IsEmpty());
}

TEST_F(ServiceTest, AControlTokenCanEndTheReasoning) {
  request_.clear_text();
  request_.add_messages()->set_role("user");
  request_.set_chat_template_kwargs(R"({"thinking": true})");
  Start();
  const v1::GenerateResponse news = Feed({.tokens = {{'a'}, {kBegin}, {kEndThink}, {'b'}}});
  EXPECT_EQ(news.reasoning(), "a");
  EXPECT_EQ(news.text(), "b");
}

TEST_F(ServiceTest, TheEchoComesWholeAndOnce) {
  request_.set_echo(true);
  request_.set_logprobs(0);
  Start();
  EXPECT_FALSE(Feed({.prompt_scores = Spell("a")}).has_prompt());
  const v1::Echo echo = Feed({.prompt_scores = Spell("b"), .tokens = Spell("c")}).prompt();
  EXPECT_EQ(echo.text(), "ab");
  ASSERT_EQ(echo.logprobs_size(), 3);
  EXPECT_EQ(echo.logprobs(0).token().piece(), "<s>");
  EXPECT_EQ(echo.logprobs(2).token().logprob(), -1);
  EXPECT_FALSE(Feed({.tokens = Spell("d")}).has_prompt());
}

TEST_F(ServiceTest, DroppingAGenerationCancelsItAndLateTokensAreHarmless) {
  Start();
  generation_.reset();
  EXPECT_THAT(engine_->cancelled, ElementsAre(kId));
  engine_->sink({.tokens = Spell("late"), .ending = Ending::kCancelled});
}

TEST_F(ServiceTest, ARequestIsCountedOnceAndBeforeItsLastResponseIsSent) {
  Start();
  Feed({.tokens = Spell("c"), .ending = Ending::kLength});
  const std::string metrics = service_.metrics().Render({});
  EXPECT_THAT(metrics, HasSubstr("yoke_requests_total{outcome=\"finished\"} 1\n"));
  generation_.reset();
  EXPECT_EQ(service_.metrics().Render({}), metrics);
}

TEST_F(ServiceTest, FailuresReachOpenAndNewRequests) {
  Start();
  const absl::Status failure = absl::UnavailableError("rank 1 died");
  engine_->sink({.ending = Ending::kFailed, .failure = failure});
  EXPECT_THAT(generation_->Next(kNow), FailsWith("rank 1 died"));
  service_.SetFailed(failure);
  EXPECT_THAT(service_.Generate(request_), FailsWith("rank 1 died"));
  EXPECT_EQ(service_.Status().state(), v1::STATE_FAILED);
}

}  // namespace
}  // namespace yoke
