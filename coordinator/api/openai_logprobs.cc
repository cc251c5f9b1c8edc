#include "coordinator/api/openai_logprobs.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

int64_t Characters(const std::string& text) {
  return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
}

// Names are the keys of `top_logprobs`, so tokens that are not text need distinct ones too.
std::string TokenName(const v1::TokenLogprob& token) {
  const std::string& piece = token.piece();
  if (piece.empty()) return absl::StrCat("token_id:", token.id());
  if (ValidUtf8Prefix(piece) == piece.size()) return piece;
  std::string name = "bytes:";
  for (const char byte : piece) absl::StrAppendFormat(&name, "\\x%02x", static_cast<uint8_t>(byte));
  return name;
}

Json ChatToken(const v1::TokenLogprob& token) {
  return {{"token", TokenName(token)},
          {"logprob", token.logprob()},
          {"bytes", std::vector<uint8_t>(token.piece().begin(), token.piece().end())}};
}

}  // namespace

LogprobsWriter::LogprobsWriter(OpenAiRoute route, int64_t& characters, TextSink write)
    : route_(route), characters_(characters), write_(write) {
  write_(route_ == OpenAiRoute::kChat ? R"({"content":[)" : R"({"top_logprobs":[)");
}

void LogprobsWriter::AddOfPrompt(const v1::Logprobs& position, const std::string& text) {
  const bool is_first = positions_ == 0;
  if (is_first) characters_ = Characters(text);
  const std::string& piece = position.token().piece();
  AddColumns(position, prompt_offset_, /*is_predicted=*/!is_first);
  // A beginning-of-text token that the tokenizer added is not in the text.
  if (!is_first || text.starts_with(piece)) prompt_offset_ += Characters(piece);
}

void LogprobsWriter::Add(const v1::Logprobs& position) {
  if (route_ != OpenAiRoute::kChat) {
    AddColumns(position, characters_, /*is_predicted=*/true);
    characters_ += Characters(position.token().piece());
    return;
  }
  Json entry = ChatToken(position.token());
  Json& top = entry["top_logprobs"] = Json::array();
  for (const v1::TokenLogprob& token : position.top()) top.push_back(ChatToken(token));
  write_(NextSeparator() + DumpJson(entry));
}

void LogprobsWriter::AddColumns(const v1::Logprobs& position, int64_t offset, bool is_predicted) {
  Json top = Json::object();
  for (const v1::TokenLogprob& token : position.top()) {
    top.emplace(TokenName(token), token.logprob());
  }
  const char* separator = NextSeparator();
  write_(separator + (is_predicted ? DumpJson(top) : "null"));
  absl::StrAppend(&tokens_, separator, DumpJson(TokenName(position.token())));
  absl::StrAppend(&logprobs_, separator,
                  is_predicted ? DumpJson(position.token().logprob()) : "null");
  absl::StrAppend(&offsets_, separator, offset);
}

void LogprobsWriter::Finish() {
  if (route_ == OpenAiRoute::kChat) return write_("]}");
  write_(absl::StrCat(R"(],"tokens":[)", tokens_, R"(],"token_logprobs":[)", logprobs_,
                      R"(],"text_offset":[)", offsets_, "]}"));
}

}  // namespace yoke
