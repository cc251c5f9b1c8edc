#include <algorithm>
#include <optional>

#include "absl/strings/numbers.h"
#include "common/base/op_limits.h"
#include "common/files/errors.h"
#include "coordinator/text/pre_tokenizers.h"
#include "coordinator/text/text_sources.h"

namespace yoke {
namespace {

Token MakeToken(const std::string& spelling, int64_t gguf_type, bool merges_characters) {
  constexpr int64_t kByteType = 6;  // Spelled as <0x0A>.
  if (uint32_t byte = 0; merges_characters && gguf_type == kByteType && spelling.size() == 6 &&
                         absl::SimpleHexAtoi(spelling.substr(3, 2), &byte)) {
    return {.bytes = {static_cast<char>(byte)}, .kind = Token::Kind::kMerged, .is_fallback = true};
  }
  switch (gguf_type) {
    case 2:  // Unknown.
    case 3:  // Control.
      return {spelling, Token::Kind::kSpecial};
    case 4:  // User-defined.
      return {spelling, Token::Kind::kAdded};
    case 5:
      return {"", Token::Kind::kUnused};
    default:
      return {(merges_characters ? FromSpaceMarks : FromByteLevel)(spelling), Token::Kind::kMerged};
  }
}

absl::StatusOr<std::vector<Token>> ReadTokens(const Metadata& metadata, bool merges_characters) {
  ASSIGN_OR_RETURN(const auto spellings, metadata.Texts("tokenizer.ggml.tokens"));
  ASSIGN_OR_RETURN(const auto types, metadata.Integers("tokenizer.ggml.token_type"));
  if (types.size() != spellings.size()) {
    return Invalid("the tokenizer has %d tokens, but %d types", spellings.size(), types.size());
  }
  std::vector<Token> tokens;
  tokens.reserve(spellings.size());
  for (size_t id = 0; id < spellings.size(); ++id)
    tokens.push_back(MakeToken(spellings[id], types[id], merges_characters));
  return tokens;
}

// The token that has the `role`, such as "bos".
absl::StatusOr<std::optional<TokenId>> FindRole(const Metadata& metadata, const std::string& role,
                                                const Vocabulary& vocabulary) {
  const std::string key = "tokenizer.ggml." + role + "_token_id";
  if (!metadata.Has(key)) return std::nullopt;
  ASSIGN_OR_RETURN(const int64_t id, metadata.Integer(key));
  ASSIGN_OR_RETURN(const TokenId checked, InFile(key, CheckTokenId(id, vocabulary.tokens.size())));
  return checked;
}

absl::Status FindEndIds(const Metadata& metadata, Vocabulary& vocabulary) {
  for (const char* role : {"eos", "eot", "eom"}) {
    ASSIGN_OR_RETURN(const auto id, FindRole(metadata, role, vocabulary));
    if (id) vocabulary.end_ids.push_back(*id);
  }
  // Ollama's files list them all.
  if (constexpr const char* kList = "tokenizer.ggml.eos_token_ids"; metadata.Has(kList)) {
    ASSIGN_OR_RETURN(const auto ids, metadata.Integers(kList));
    for (const int64_t id : ids) {
      ASSIGN_OR_RETURN(const TokenId end,
                       InFile(kList, CheckTokenId(id, vocabulary.tokens.size())));
      vocabulary.end_ids.push_back(end);
    }
  }
  // Conversion keeps one of the model's end tokens, so the others are known by their spelling.
  static constexpr std::string_view kEndSpellings[] = {
      "<|im_end|>",       "<|endoftext|>", "<|end_of_text|>",
      "<|eot_id|>",       "<|eom_id|>",    "<|observation|>",
      "<|return|>",       "<|call|>",      "<turn|>",
      "<|tool_response>", "<eos>"};
  for (TokenId id = 0; id < std::ssize(vocabulary.tokens); ++id) {
    const Token& token = vocabulary.tokens[id];
    if (token.kind != Token::Kind::kMerged && std::ranges::count(kEndSpellings, token.bytes) > 0) {
      vocabulary.end_ids.push_back(id);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Vocabulary> ReadVocabulary(const Metadata& metadata) {
  ASSIGN_OR_RETURN(const std::string model, metadata.Text("tokenizer.ggml.model"));
  const bool is_gemma = model == "gemma4";
  if (model != "gpt2" && !is_gemma) {
    return absl::UnimplementedError("the tokenizer " + Quoted(model) +
                                    (model == "llama" ? " (SentencePiece)" : "") +
                                    " is not supported; only byte-level BPE and Gemma 4's are");
  }
  PreTokenizer rules = {.patterns = {"\n+"}};  // Gemma has no words.
  if (!is_gemma) {
    ASSIGN_OR_RETURN(const std::string name, metadata.Text("tokenizer.ggml.pre"));
    ASSIGN_OR_RETURN(rules, FindPreTokenizer(name));
  }
  Vocabulary vocabulary{.split_patterns = rules.patterns,
                        .merges_characters = is_gemma,
                        .ignore_merges = rules.ignore_merges};
  ASSIGN_OR_RETURN(vocabulary.normalize_nfc, metadata.Flag("tokenizer.ggml.normalizer.nfc", false));
  ASSIGN_OR_RETURN(vocabulary.tokens, ReadTokens(metadata, is_gemma));
  ASSIGN_OR_RETURN(const auto merges, metadata.Texts("tokenizer.ggml.merges"));
  for (const std::string& merge : merges) RETURN_IF_ERROR(AddMerge(merge, vocabulary));

  ASSIGN_OR_RETURN(const bool add_bos,
                   metadata.Flag("tokenizer.ggml.add_bos_token", rules.adds_bos));
  ASSIGN_OR_RETURN(const auto bos, FindRole(metadata, "bos", vocabulary));
  // Early conversions of Gemma 4 say that it needs none, but it does.
  if ((add_bos || is_gemma) && bos) vocabulary.prefix = {*bos};
  RETURN_IF_ERROR(FindEndIds(metadata, vocabulary));
  return vocabulary;
}

absl::StatusOr<ChatTemplate::Source> ReadTemplate(const Metadata& metadata,
                                                  const Vocabulary& vocabulary) {
  ChatTemplate::Source source;
  ASSIGN_OR_RETURN(source.text, metadata.Text("tokenizer.chat_template", ""));
  ASSIGN_OR_RETURN(source.tool_use_text, metadata.Text("tokenizer.chat_template.tool_use", ""));
  for (const auto& [role, variable] : {std::pair{"bos", "bos_token"},
                                       {"eos", "eos_token"},
                                       {"padding", "pad_token"},
                                       {"unknown", "unk_token"}}) {
    const std::optional<TokenId> id = FindRole(metadata, role, vocabulary).value_or(std::nullopt);
    if (id) source.special_tokens[variable] = vocabulary.tokens[*id].bytes;
  }
  return source;
}

// Gemma 4 12B lists the markers of its images and audio.
absl::StatusOr<std::vector<int32_t>> ReadSuppressed(const Metadata& metadata,
                                                    const Vocabulary& vocabulary) {
  constexpr const char* kKey = "tokenizer.ggml.suppress_tokens";
  constexpr size_t kMost = kMaxLogitBiases / 4;  // They share that room with a request's biases.
  std::vector<int32_t> tokens;
  if (!metadata.Has(kKey)) return tokens;
  ASSIGN_OR_RETURN(const std::span<const int64_t> ids, metadata.Integers(kKey));
  for (const int64_t id : ids) {
    if (id >= 0 && id < std::ssize(vocabulary.tokens)) tokens.push_back(static_cast<int32_t>(id));
  }
  if (tokens.size() <= kMost) return tokens;
  return absl::UnimplementedError(
      absl::StrFormat("%s has %d tokens, but Yoke supports %d", kKey, tokens.size(), kMost));
}

}  // namespace

absl::StatusOr<TextSource> ReadGgufText(const Metadata& metadata) {
  TextSource source;
  ASSIGN_OR_RETURN(source.vocabulary, ReadVocabulary(metadata));
  source.chat_template = ReadTemplate(metadata, source.vocabulary);
  source.sampling = ReadSamplingDefaults(metadata);
  ASSIGN_OR_RETURN(source.sampling.suppressed, ReadSuppressed(metadata, source.vocabulary));
  return source;
}

}  // namespace yoke
