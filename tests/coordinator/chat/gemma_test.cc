#include <gmock/gmock.h>

#include "tests/coordinator/chat/parsing.h"

namespace yoke {
namespace {

std::string Call(const std::string& name, const std::string& arguments) {
  return "<|tool_call>call:" + name + "{" + arguments + "}<tool_call|>";
}

TEST(GemmaTest, ReadsReasoningProseAndCalls) {
  const std::string calls = Call("shell", R"(command:<|"|>ls<|"|>)") + Call("other", "");
  EXPECT_EQ(
      Parse(kGemma, "<|channel>thought\nHm.\n<channel|>So." + calls),
      (ReplyParts{
          "Hm.", "So.", {Whole("shell", R"({"command":"ls"})", 3), Whole("other", "{}", 3)}}));
  EXPECT_EQ(Parse(kGemma, "<|channel>thought\n<channel|>Yes."), (ReplyParts{"", "Yes."}));
}

TEST(GemmaTest, ArgumentsBecomeJson) {
  for (const auto& [written, json] : std::vector<std::pair<std::string, std::string>>{
           {"a:<|\"|> \"x\"\\\n},<|<tool_call|>é<|\"|>", R"({"a":" \"x\"\\\n},<|<tool_call|>é"})"},
           {R"(a:<|"|><|"|>,b:<|"|>7<|"|>,c:-1.5e3,d:None)",
            R"({"a":"","b":"7","c":-1.5e3,"d":null})"},
           {R"(a:[{b:<|"|>"]<|"|>,<|"|>c:d<|"|>:[]},true],e f:{})",
            R"({"a":[{"b":"\"]","c:d":[]},true],"e f":{}})"},
           {" a : 1 ,\n \"b\": \"x\\\",\" , ", R"({"a":1,"b":"x\","})"}}) {
    EXPECT_EQ(Parse(kGemma, Call("other", written)), (ReplyParts{"", "", {Whole("other", json)}}));
  }
}

TEST(GemmaTest, ACallThatEndsInAStringIsNotComplete) {
  const ReplyParts parts = Parse(kGemma, R"(<|tool_call>call:shell{command:<|"|>rm -r /tmp)");
  ASSERT_EQ(parts.calls.size(), 1);
  EXPECT_FALSE(parts.calls[0].is_complete);
}

TEST(GemmaTest, AQuotedCallIsText) {
  const std::string text = "Write `" + Call("shell", "") + "` for that.";
  EXPECT_EQ(Parse(kGemma, text), (ReplyParts{"", text}));
}

}  // namespace
}  // namespace yoke
