#include "coordinator/api/tokenizer_routes.h"

#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "coordinator/api/chat_fields.h"
#include "coordinator/api/json_fields.h"
#include "coordinator/api/openai_request.h"
#include "coordinator/api/server_options.h"
#include "coordinator/text/json_text.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

struct TokenizeCall {
  std::string model;
  std::optional<std::string> text;  // Not set for messages.
  bool add_bos = false;
  bool parse_special = true;
  bool with_pieces = false;   // llama.cpp's: each token is an object.
  bool with_strings = false;  // vLLM's: a second array.
};

absl::StatusOr<TokenizeCall> ParseTokenizeCall(std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  // By default vLLM adds the beginning-of-text token, and llama.cpp does not.
  const bool is_vllm = fields.Find("prompt") != nullptr;
  TokenizeCall call{
      .model = ReadModel(fields),
      .text = fields.String(is_vllm ? "prompt" : "content"),
      .add_bos = fields.Bool(is_vllm ? "add_special_tokens" : "add_special").value_or(is_vllm),
      .parse_special = fields.Bool("parse_special").value_or(true),
      .with_pieces = fields.Bool("with_pieces").value_or(false),
      .with_strings = fields.Bool("return_token_strs").value_or(false)};
  if (call.text.has_value() == (fields.Find("messages") != nullptr)) {
    fields.Fail("content", "is required, or else either prompt or messages");
  }
  RETURN_IF_ERROR(outcome);
  return call;
}

absl::StatusOr<std::vector<TokenId>> EncodeText(const Tokenizer& tokenizer,
                                                const TokenizeCall& call) {
  const std::string& text = *call.text;
  ASSIGN_OR_RETURN(std::vector<TokenId> tokens, tokenizer.Encode(text, {.add_bos = call.add_bos}));
  if (call.parse_special) return tokens;
  // The special tokens come in the order of their spellings, so one pass finds them all.
  std::vector<size_t> plain_bytes;
  size_t done = 0;
  for (const TokenId id : std::span(tokens).subspan(tokenizer.Encode("", {call.add_bos})->size())) {
    if (!tokenizer.IsSpecial(id)) continue;
    plain_bytes.push_back(text.find(tokenizer.Bytes(id), done));
    done = plain_bytes.back() + tokenizer.Bytes(id).size();
  }
  return tokenizer.Encode(text, {call.add_bos, plain_bytes});
}

// The prompt that a chat completion with this body would read.
absl::StatusOr<Prompt> RenderChat(const Service& service, std::string_view body) {
  ASSIGN_OR_RETURN(const OpenAiCall call, ParseOpenAiCall(OpenAiRoute::kChat, body));
  return service.Render(call.Request(0));
}

// Its text, or its bytes as numbers if they are not whole characters.
Json Piece(std::string_view bytes) {
  if (ValidUtf8Prefix(bytes) == bytes.size()) return bytes;
  return std::vector<uint8_t>(bytes.begin(), bytes.end());
}

// Joins each token's JSON as text, which takes a fraction of the memory of a tree.
template <typename ToJson>
std::string JsonArray(const std::vector<TokenId>& tokens, const ToJson& to_json) {
  const auto append = [&](std::string* text, TokenId id) { absl::StrAppend(text, to_json(id)); };
  return absl::StrCat("[", absl::StrJoin(tokens, ",", append), "]");
}

}  // namespace

absl::StatusOr<std::string> AnswerTokenize(const Service& service, std::string_view body) {
  ASSIGN_OR_RETURN(const TokenizeCall call, ParseTokenizeCall(body));
  ASSIGN_OR_RETURN(const ServedModel model, service.Find(call.model));
  const Tokenizer& tokenizer = model.frontend->text.tokenizer;
  std::vector<TokenId> tokens;
  if (call.text) {
    ASSIGN_OR_RETURN(tokens, EncodeText(tokenizer, call));
  } else {
    ASSIGN_OR_RETURN(Prompt prompt, RenderChat(service, body));
    tokens = std::move(prompt.tokens);
  }

  const auto entry = [&](TokenId id) {
    return call.with_pieces ? DumpJson({{"id", id}, {"piece", Piece(tokenizer.Bytes(id))}})
                            : absl::StrCat(id);
  };
  const auto spelling = [&](TokenId id) { return DumpJson(tokenizer.Bytes(id)); };
  return absl::StrCat(R"({"count":)", tokens.size(), R"(,"max_model_len":)", model.context,
                      R"(,"tokens":)", JsonArray(tokens, entry), R"(,"token_strs":)",
                      call.with_strings ? JsonArray(tokens, spelling) : "null", "}");
}

absl::StatusOr<std::string> AnswerDetokenize(const Service& service, std::string_view body) {
  ASSIGN_OR_RETURN(const Json object, ParseJsonObject(body, "the body"));
  absl::Status outcome;
  const JsonFields fields(object, outcome);
  ASSIGN_OR_RETURN(const ServedModel model, service.Find(ReadModel(fields)));
  const Tokenizer& tokenizer = model.frontend->text.tokenizer;
  const Json& tokens = MemberOf(object, "tokens");
  if (!tokens.is_array()) fields.FailType("tokens", tokens, "an array of token ids");
  std::string bytes;
  for (size_t i = 0; fields.ok() && i < tokens.size(); ++i) {
    const TokenId id = AsInt32(tokens[i]).value_or(-1);
    if (id < 0 || id >= tokenizer.size()) {
      fields.FailType(Element("tokens", i), tokens[i],
                      absl::StrCat("a token id from 0 to ", tokenizer.size() - 1));
    }
    bytes += tokenizer.Bytes(id);
    if (bytes.size() > kMaxRequestBytes) {
      fields.Fail("tokens", absl::StrCat("spell more than ", kMaxRequestBytes, " bytes"));
    }
  }
  RETURN_IF_ERROR(outcome);
  const std::string text = DumpJson(ToValidUtf8(bytes));
  return absl::StrCat(R"({"content":)", text, R"(,"prompt":)", text, "}");
}

absl::StatusOr<std::string> AnswerApplyTemplate(const Service& service, std::string_view body) {
  ASSIGN_OR_RETURN(Prompt prompt, RenderChat(service, body));
  return DumpJson({{"prompt", std::move(prompt.text)}});
}

}  // namespace yoke
