#include <nlohmann/json.hpp>

#include "common/files/errors.h"
#include "common/files/json.h"
#include "common/files/mapped_file.h"
#include "coordinator/text/pre_tokenizers.h"
#include "coordinator/text/text_sources.h"

namespace yoke {
namespace {

namespace fs = std::filesystem;
using SortedJson = nlohmann::json;

constexpr size_t kMaxTokens = size_t{1} << 22;

// Null if absent, and null can be iterated over as if empty.
const SortedJson& Member(const SortedJson& object, const char* name) {
  static const SortedJson null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

// Empty unless `value` is a string.
std::string TextOf(const SortedJson& value) {
  return value.is_string() ? value.get<std::string>() : "";
}

bool IsSet(const SortedJson& object, const char* name) { return Member(object, name) == true; }

std::string TypeOf(const SortedJson& step) { return TextOf(Member(step, "type")); }

absl::Status Unsupported(const std::string& what) {
  return absl::UnimplementedError(what + " is not supported; Yoke reads byte-level BPE tokenizers");
}

// The steps of a stage, which is null, one step, or a Sequence that lists them under `list`.
std::vector<const SortedJson*> Steps(const SortedJson& stage, const char* list) {
  if (stage.is_null()) return {};
  if (TypeOf(stage) != "Sequence") return {&stage};
  std::vector<const SortedJson*> steps;
  for (const SortedJson& step : Member(stage, list)) steps.push_back(&step);
  return steps;
}

absl::StatusOr<TokenId> ReadId(const SortedJson& id, size_t count) {
  if (!id.is_number_integer()) return Invalid("a token id is %s, not an integer", id.type_name());
  return CheckTokenId(id.get<int64_t>(), count);
}

absl::Status SetToken(const SortedJson& json_id, Token token, Vocabulary& vocabulary) {
  ASSIGN_OR_RETURN(const size_t id, ReadId(json_id, kMaxTokens));
  if (id >= vocabulary.tokens.size()) vocabulary.tokens.resize(id + 1);
  vocabulary.tokens[id] = std::move(token);
  return absl::OkStatus();
}

absl::Status AddWholeToken(const SortedJson& id, const SortedJson& added, Vocabulary& vocabulary) {
  if (IsSet(added, "single_word")) return Unsupported("an added token with single_word");
  return SetToken(id,
                  {.bytes = TextOf(Member(added, "content")),
                   .kind = IsSet(added, "special") ? Token::Kind::kSpecial : Token::Kind::kAdded,
                   .strip_left = IsSet(added, "lstrip"),
                   .strip_right = IsSet(added, "rstrip")},
                  vocabulary);
}

absl::Status ReadModel(const SortedJson& model, Vocabulary& vocabulary) {
  // The oldest files do not name their type.
  if (model.contains("type") ? TypeOf(model) != "BPE" : !model.contains("merges")) {
    return Unsupported("the model " + Quoted(TypeOf(model)));
  }
  if (IsSet(model, "byte_fallback")) return Unsupported("BPE with byte_fallback (SentencePiece)");
  if (const SortedJson& dropout = Member(model, "dropout"); !dropout.is_null() && dropout != 0) {
    return Unsupported("BPE with dropout");
  }
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (!TextOf(Member(model, affix)).empty()) return Unsupported(affix);
  }
  vocabulary.ignore_merges = IsSet(model, "ignore_merges");
  for (const auto& [spelling, id] : Member(model, "vocab").items()) {
    RETURN_IF_ERROR(SetToken(id, {FromByteLevel(spelling), Token::Kind::kMerged}, vocabulary));
  }
  for (const SortedJson& merge : Member(model, "merges")) {
    const bool pair = merge.is_array() && merge.size() == 2;
    RETURN_IF_ERROR(
        AddMerge(pair ? TextOf(merge[0]) + " " + TextOf(merge[1]) : TextOf(merge), vocabulary));
  }
  return absl::OkStatus();
}

absl::Status ReadNormalizer(const SortedJson& stage, Vocabulary& vocabulary) {
  for (const SortedJson* step : Steps(stage, "normalizers")) {
    if (TypeOf(*step) != "NFC") return Unsupported("the normalizer " + Quoted(TypeOf(*step)));
    vocabulary.normalize_nfc = true;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> SplitPattern(const SortedJson& step) {
  if (TypeOf(step) == "Digits") return IsSet(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)";
  if (TypeOf(step) != "Split") return Unsupported("the pre-tokenizer " + Quoted(TypeOf(step)));
  const std::string behavior = TextOf(Member(step, "behavior"));
  const SortedJson& source = Member(step, "pattern");
  std::string pattern = source.contains("Regex") ? TextOf(Member(source, "Regex"))
                                                 : R"(\Q)" + TextOf(Member(source, "String"));
  // Conversions from tiktoken remove whatever lies between matches.
  const bool removes_nothing =
      behavior == "Removed" && IsSet(step, "invert") && LeavesNoGaps(pattern);
  if (behavior == "Isolated" || removes_nothing) return pattern;
  return Unsupported("a Split with the behavior " + Quoted(behavior));
}

absl::Status ReadPreTokenizer(const SortedJson& stage, Vocabulary& vocabulary) {
  const std::vector<const SortedJson*> steps = Steps(stage, "pretokenizers");
  for (const SortedJson* step : steps) {
    if (step == steps.back() && TypeOf(*step) == "ByteLevel") {
      if (IsSet(*step, "add_prefix_space")) return Unsupported("ByteLevel with add_prefix_space");
      if (Member(*step, "use_regex") != false) vocabulary.split_patterns.emplace_back(kGpt2Pattern);
      return absl::OkStatus();
    }
    ASSIGN_OR_RETURN(vocabulary.split_patterns.emplace_back(), SplitPattern(*step));
  }
  return Unsupported("a pre-tokenizer that does not end with ByteLevel");
}

absl::Status ReadPrefix(const SortedJson& processor, Vocabulary& vocabulary) {
  bool after_text = false;
  for (const SortedJson& part : Member(processor, "single")) {
    if (part.contains("Sequence")) {
      after_text = true;
      continue;
    }
    if (after_text) return Unsupported("a post-processor that appends tokens");
    const std::string name = TextOf(Member(Member(part, "SpecialToken"), "id"));
    for (const SortedJson& id :
         Member(Member(Member(processor, "special_tokens"), name.c_str()), "ids")) {
      ASSIGN_OR_RETURN(vocabulary.prefix.emplace_back(), ReadId(id, vocabulary.tokens.size()));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Vocabulary> ReadTokenizer(const SortedJson& tokenizer) {
  Vocabulary vocabulary;
  RETURN_IF_ERROR(ReadModel(Member(tokenizer, "model"), vocabulary));
  RETURN_IF_ERROR(ReadNormalizer(Member(tokenizer, "normalizer"), vocabulary));
  RETURN_IF_ERROR(ReadPreTokenizer(Member(tokenizer, "pre_tokenizer"), vocabulary));
  for (const SortedJson* step : Steps(Member(tokenizer, "decoder"), "decoders")) {
    if (TypeOf(*step) != "ByteLevel") return Unsupported("the decoder " + Quoted(TypeOf(*step)));
  }
  for (const SortedJson& added : Member(tokenizer, "added_tokens")) {
    RETURN_IF_ERROR(AddWholeToken(Member(added, "id"), added, vocabulary));
  }
  for (const SortedJson* step : Steps(Member(tokenizer, "post_processor"), "processors")) {
    if (TypeOf(*step) == "TemplateProcessing") {
      RETURN_IF_ERROR(ReadPrefix(*step, vocabulary));
    } else if (TypeOf(*step) != "ByteLevel") {
      return Unsupported("the post-processor " + Quoted(TypeOf(*step)));
    }
  }
  return vocabulary;
}

absl::StatusOr<SortedJson> ReadJson(const fs::path& path) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  return InFile(path, ParseJsonObject(file.text()));
}

bool Exists(const fs::path& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

absl::StatusOr<SortedJson> ReadOptionalJson(const fs::path& path) {
  return Exists(path) ? ReadJson(path) : SortedJson();
}

// tokenizer_config.json may override steps of tokenizer.json, and have added tokens that it lacks.
absl::Status ApplyConfig(const SortedJson& config, Vocabulary& vocabulary) {
  for (const char* setting : {"add_prefix_space", "split_special_tokens"}) {
    if (IsSet(config, setting)) return Unsupported(setting);
  }
  for (const auto& [id, added] : Member(config, "added_tokens_decoder").items()) {
    const SortedJson number = SortedJson::parse(id, nullptr, /*allow_exceptions=*/false);
    RETURN_IF_ERROR(AddWholeToken(number, added, vocabulary));
  }
  return absl::OkStatus();
}

using SpecialTokens = std::map<std::string, std::string>;

// Those that `tokens` has already are kept.
void CollectSpecialTokens(const SortedJson& config, SpecialTokens& tokens) {
  for (const auto& [name, value] : config.items()) {
    const std::string text = TextOf(value.is_object() ? Member(value, "content") : value);
    if (name.ends_with("_token") && !text.empty()) tokens.emplace(name, text);
  }
}

absl::Status FindEndIds(const fs::path& folder, const SpecialTokens& special,
                        Vocabulary& vocabulary) {
  for (const char* name : {"generation_config.json", "config.json"}) {
    ASSIGN_OR_RETURN(const SortedJson config, ReadOptionalJson(folder / name));
    // Iterating over a lone number visits that number.
    for (const SortedJson& id : Member(config, "eos_token_id")) {
      ASSIGN_OR_RETURN(vocabulary.end_ids.emplace_back(),
                       InFile(folder / name, ReadId(id, vocabulary.tokens.size())));
    }
    if (!vocabulary.end_ids.empty()) break;
  }
  const auto eos = special.find("eos_token");
  for (TokenId id = 0; eos != special.end() && id < std::ssize(vocabulary.tokens); ++id) {
    if (vocabulary.tokens[id].bytes == eos->second) vocabulary.end_ids.push_back(id);
  }
  return absl::OkStatus();
}

// A template's own file comes before the entry in tokenizer_config.json.
absl::StatusOr<std::string> ReadTemplateText(const fs::path& path, const SortedJson& config,
                                             const std::string& name) {
  if (Exists(path)) {
    ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
    return std::string(file.text());
  }
  const SortedJson& entry = Member(config, "chat_template");
  if (!entry.is_array()) return name == "default" ? TextOf(entry) : "";
  for (const SortedJson& named : entry) {
    if (TextOf(Member(named, "name")) == name) return TextOf(Member(named, "template"));
  }
  return "";
}

absl::StatusOr<ChatTemplate::Source> ReadTemplate(const fs::path& folder, const SortedJson& config,
                                                  SpecialTokens special) {
  ChatTemplate::Source source{.special_tokens = std::move(special)};
  ASSIGN_OR_RETURN(source.text,
                   ReadTemplateText(folder / "chat_template.jinja", config, "default"));
  ASSIGN_OR_RETURN(
      source.tool_use_text,
      ReadTemplateText(folder / "additional_chat_templates/tool_use.jinja", config, "tool_use"));
  return source;
}

absl::StatusOr<SamplingDefaults> ReadSampling(const fs::path& path) {
  if (!Exists(path)) return SamplingDefaults();
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(const Metadata settings, InFile(path, Metadata::FromJson(file.text())));
  return ReadSamplingDefaults(settings);
}

}  // namespace

absl::StatusOr<TextSource> ReadHuggingFaceText(const fs::path& folder) {
  const fs::path tokenizer_path = folder / "tokenizer.json";
  const fs::path config_path = folder / "tokenizer_config.json";
  if (!Exists(tokenizer_path) && Exists(folder / "tokenizer.model")) {
    return InFile(folder, Unsupported("tokenizer.model (SentencePiece)"));
  }
  ASSIGN_OR_RETURN(const SortedJson tokenizer, ReadJson(tokenizer_path));
  ASSIGN_OR_RETURN(const SortedJson config, ReadOptionalJson(config_path));
  ASSIGN_OR_RETURN(const SortedJson special_map,
                   ReadOptionalJson(folder / "special_tokens_map.json"));
  SpecialTokens special;
  CollectSpecialTokens(config, special);
  CollectSpecialTokens(special_map, special);

  TextSource source;
  ASSIGN_OR_RETURN(source.vocabulary, InFile(tokenizer_path, ReadTokenizer(tokenizer)));
  RETURN_IF_ERROR(InFile(config_path, ApplyConfig(config, source.vocabulary)));
  RETURN_IF_ERROR(FindEndIds(folder, special, source.vocabulary));
  source.chat_template = ReadTemplate(folder, config, std::move(special));
  ASSIGN_OR_RETURN(source.sampling, ReadSampling(folder / "generation_config.json"));
  return source;
}

}  // namespace yoke
