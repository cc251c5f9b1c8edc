#include <algorithm>
#include <optional>

#include "common/files/errors.h"
#include "coordinator/text/text_sources.h"

namespace yoke {
namespace {

// A GGUF file holds only the name of its splitting rules.
struct PreTokenizer {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;
  bool ignore_merges = false;
  bool adds_bos = false;  // Unless the file says otherwise.
};

// The pattern that GPT-4 brought in, which models vary in what makes a word and a number.
std::string WordPattern(const std::string& letters, const std::string& number) {
  return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[)" + letters + "]+|" + number +
         R"(| ?[^\s)" + letters + R"(\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

constexpr const char* kHanAndKanaPattern = R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)";
// An ASCII word takes one ASCII punctuation mark before it.
constexpr const char* kDeepSeekWordPattern =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

absl::StatusOr<PreTokenizer> FindPreTokenizer(const std::string& name) {
  const PreTokenizer known[] = {
      {{"qwen2", "deepseek-r1-qwen"}, {WordPattern(R"(\p{L})", R"(\p{N})")}},
      {{"qwen35"}, {WordPattern(R"(\p{L}\p{M})", R"(\p{N})")}},
      {{"llama-bpe", "llama3", "llama-v3"}, {WordPattern(R"(\p{L})", R"(\p{N}{1,3})")}, true, true},
      {{"dbrx", "smaug-bpe"}, {WordPattern(R"(\p{L})", R"(\p{N}{1,3})")}},
      {{"smollm", "refact", "starcoder"}, {R"(\p{N})", kGpt2Pattern}},
      {{"gpt-2"}, {kGpt2Pattern}},
      {{"deepseek-v3", "joyai-llm"}, {R"(\p{N}{1,3})", kHanAndKanaPattern, kDeepSeekWordPattern}},
  };
  std::string names;
  for (const PreTokenizer& candidate : known) {
    for (const std::string_view spelling : candidate.names) {
      if (spelling == name) return candidate;
      names.append(names.empty() ? "" : ", ").append(spelling);
    }
  }
  return absl::UnimplementedError("the pre-tokenizer " + Quoted(name) +
                                  " is not supported; these are: " + names);
}

Token MakeToken(const std::string& spelling, int64_t gguf_type) {
  switch (gguf_type) {
    case 2:  // Unknown.
    case 3:  // Control.
      return {spelling, Token::Kind::kSpecial};
    case 4:  // User-defined.
      return {spelling, Token::Kind::kAdded};
    case 5:
      return {"", Token::Kind::kUnused};
    default:
      return {FromByteLevel(spelling), Token::Kind::kMerged};
  }
}

absl::StatusOr<std::vector<Token>> ReadTokens(const Metadata& metadata) {
  ASSIGN_OR_RETURN(const auto spellings, metadata.Texts("tokenizer.ggml.tokens"));
  ASSIGN_OR_RETURN(const auto types, metadata.Integers("tokenizer.ggml.token_type"));
  if (types.size() != spellings.size()) {
    return Invalid("the tokenizer has %d tokens, but %d types", spellings.size(), types.size());
  }
  std::vector<Token> tokens;
  tokens.reserve(spellings.size());
  for (size_t id = 0; id < spellings.size(); ++id)
    tokens.push_back(MakeToken(spellings[id], types[id]));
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
  // Conversion keeps one of the model's end tokens, so the others are known by their spelling.
  static constexpr std::string_view kEndSpellings[] = {
      "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"};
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
  if (model != "gpt2") {
    return absl::UnimplementedError("the tokenizer " + Quoted(model) +
                                    (model == "llama" ? " (SentencePiece)" : "") +
                                    " is not supported; only byte-level BPE is");
  }
  ASSIGN_OR_RETURN(const std::string name, metadata.Text("tokenizer.ggml.pre"));
  ASSIGN_OR_RETURN(const PreTokenizer rules, FindPreTokenizer(name));
  Vocabulary vocabulary{.split_patterns = rules.patterns, .ignore_merges = rules.ignore_merges};
  ASSIGN_OR_RETURN(vocabulary.tokens, ReadTokens(metadata));
  ASSIGN_OR_RETURN(const auto merges, metadata.Texts("tokenizer.ggml.merges"));
  for (const std::string& merge : merges) RETURN_IF_ERROR(AddMerge(merge, vocabulary));

  ASSIGN_OR_RETURN(const bool add_bos,
                   metadata.Flag("tokenizer.ggml.add_bos_token", rules.adds_bos));
  ASSIGN_OR_RETURN(const auto bos, FindRole(metadata, "bos", vocabulary));
  if (add_bos && bos) vocabulary.prefix = {*bos};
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

}  // namespace

absl::StatusOr<TextSource> ReadGgufText(const Metadata& metadata) {
  TextSource source;
  ASSIGN_OR_RETURN(source.vocabulary, ReadVocabulary(metadata));
  source.chat_template = ReadTemplate(metadata, source.vocabulary);
  source.sampling = ReadSamplingDefaults(metadata);
  return source;
}

}  // namespace yoke
