#include "coordinator/text/pre_tokenizers.h"

#include "common/files/metadata.h"
#include "coordinator/text/vocabulary.h"

namespace yoke {
namespace {

// The pattern that GPT-4 brought in, which models vary in what makes a word and a number. It is
// spelt as tokenizer.json files spell it.
std::string WordPattern(const std::string& letters, const std::string& number) {
  const std::string letter = letters == R"(\p{L})" ? letters : "[" + letters + "]";
  return R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?)" + letter + "+|" + number +
         R"(| ?[^\s)" + letters + R"(\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

// Words also break where lower case turns to upper, and keep their contractions.
std::string O200kPattern() {
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
  const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?";
  return lead + upper + "*" + lower + "+" + contraction + "|" + lead + upper + "+" + lower + "*" +
         contraction + R"(|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
}

constexpr const char* kHanAndKanaPattern = R"([\x{4E00}-\x{9FA5}\x{3040}-\x{30FF}]+)";
// An ASCII word takes one ASCII punctuation mark before it.
constexpr const char* kDeepSeekWordPattern =
    R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)"
    R"(\s*[\r\n]+|\s+(?!\S)|\s+)";

}  // namespace

absl::StatusOr<PreTokenizer> FindPreTokenizer(const std::string& name) {
  const PreTokenizer known[] = {
      {{"qwen2", "deepseek-r1-qwen"}, {WordPattern(R"(\p{L})", R"(\p{N})")}},
      {{"qwen35"}, {WordPattern(R"(\p{L}\p{M})", R"(\p{N})")}},
      {{"llama-bpe", "llama3", "llama-v3"}, {WordPattern(R"(\p{L})", R"(\p{N}{1,3})")}, true, true},
      {{"glm4", "glm5"}, {WordPattern(R"(\p{L})", R"(\p{N}{1,3})")}, true},
      {{"gpt-4o"}, {O200kPattern()}},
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

bool LeavesNoGaps(const std::string& pattern) {
  return pattern == kGpt2Pattern || pattern == WordPattern(R"(\p{L})", R"(\p{N})") ||
         pattern == WordPattern(R"(\p{L})", R"(\p{N}{1,3})");
}

}  // namespace yoke
