#include "coordinator/hub/selection.h"

#include <algorithm>
#include <cstdio>
#include <map>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/files/errors.h"
#include "common/files/mapped_file.h"
#include "common/files/safetensors.h"

namespace yoke::hub {
namespace {

constexpr char kSingleWeights[] = "model.safetensors";
constexpr char kWeightIndex[] = "model.safetensors.index.json";
constexpr const char* kRequiredFiles[] = {"config.json", "tokenizer.json"};
constexpr const char* kOptionalFiles[] = {"generation_config.json", "tokenizer_config.json",
                                          "special_tokens_map.json", "chat_template.jinja",
                                          "additional_chat_templates/tool_use.jinja"};
constexpr const char* kUsualQuants[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "Q8_0"};

struct GgufModel {
  std::string stem;  // The path, without the part numbers and the extension.
  int parts = 0;     // Zero unless it is split.
  std::string label;
};

bool IsQuantName(const std::string& word) {
  for (const std::string_view prefix : {"Q", "IQ", "TQ", "F", "FP", "BF", "MXFP"}) {
    if (word.starts_with(prefix) && absl::ascii_isdigit(word[prefix.size()])) return true;
  }
  return false;
}

// "UD-IQ4_XS" for "Qwen3-30B-UD-IQ4_XS", or the stem itself if that names no quantisation.
std::string LabelOf(const std::string& stem) {
  const std::vector<std::string> words =
      absl::StrSplit(absl::AsciiStrToUpper(stem), absl::ByAnyChar("-./"));
  for (size_t i = words.size(); i-- > 0;) {
    if (IsQuantName(words[i])) return i > 0 && words[i - 1] == "UD" ? "UD-" + words[i] : words[i];
  }
  return stem;
}

std::string PartName(const GgufModel& model, int part) {
  if (model.parts == 0) return model.stem + ".gguf";
  return absl::StrFormat("%s-%05d-of-%05d.gguf", model.stem, part, model.parts);
}

GgufModel ModelOf(const std::string& name) {
  constexpr size_t kSuffixSize = std::string_view("-00001-of-00002.gguf").size();
  const size_t cut = name.size() - std::min(name.size(), kSuffixSize);
  GgufModel model{.stem = name.substr(0, cut)};
  int part = 0;
  std::sscanf(name.c_str() + cut, "-%5d-of-%5d", &part, &model.parts);
  if (model.parts < 1 || PartName(model, part) != name) model = {name.substr(0, name.rfind('.'))};
  model.label = LabelOf(model.stem);
  return model;
}

// Vision encoders, draft heads and importance matrices are GGUF files too.
bool IsGgufModel(const std::string& name) {
  const std::string base = absl::AsciiStrToLower(name.substr(name.rfind('/') + 1));
  return name.ends_with(".gguf") && !absl::StrContains(base, "mmproj") &&
         !base.starts_with("mtp-") && !base.starts_with("imatrix") &&
         !base.ends_with("imatrix.gguf");
}

std::vector<GgufModel> FindGgufModels(const std::set<std::string>& names) {
  std::vector<GgufModel> models;
  std::set<std::string> stems;
  for (const std::string& name : names) {
    if (!IsGgufModel(name)) continue;
    GgufModel model = ModelOf(name);
    if (stems.insert(model.stem).second) models.push_back(std::move(model));
  }
  return models;
}

// Those with that label or file name, or failing that, with that label after "UD-".
std::vector<GgufModel> Matching(const std::vector<GgufModel>& models, const std::string& quant) {
  std::vector<GgufModel> matches;
  for (const std::string& label : {quant, "UD-" + quant}) {
    for (const GgufModel& model : models) {
      const bool named = model.stem == quant || PartName(model, 1) == quant;
      if (named || absl::EqualsIgnoreCase(model.label, label)) matches.push_back(model);
    }
    if (!matches.empty()) break;
  }
  return matches;
}

std::string Choices(const std::vector<GgufModel>& models) {
  std::map<std::string, int> uses;
  for (const GgufModel& model : models) ++uses[model.label];
  return absl::StrJoin(models, ", ", [&](std::string* out, const GgufModel& model) {
    *out += uses[model.label] == 1 ? model.label : model.stem;
  });
}

absl::StatusOr<GgufModel> ChooseGguf(const std::vector<GgufModel>& models,
                                     const std::string& quant) {
  if (quant.empty()) {
    if (models.size() == 1) return models[0];
    for (const char* usual : kUsualQuants) {
      if (const auto matches = Matching(models, usual); matches.size() == 1) return matches[0];
    }
    return absl::NotFoundError("add a colon and one of these to the name: " + Choices(models));
  }
  const std::vector<GgufModel> matches = Matching(models, quant);
  if (matches.size() == 1) return matches[0];
  return absl::NotFoundError(absl::StrFormat("%s is %s; the choices are %s", quant,
                                             matches.empty() ? "not there" : "ambiguous",
                                             Choices(matches.empty() ? models : matches)));
}

absl::StatusOr<Selection> SelectGguf(const std::set<std::string>& names, const std::string& quant) {
  const std::vector<GgufModel> models = FindGgufModels(names);
  if (models.empty()) {
    return absl::NotFoundError(quant.empty() ? "there are no GGUF or safetensors weights"
                                             : "there are no GGUF files, so leave out :" + quant);
  }
  ASSIGN_OR_RETURN(const GgufModel model, ChooseGguf(models, quant));
  Selection selection{.entry = PartName(model, 1)};
  for (int part = 1; part <= std::max(model.parts, 1); ++part) {
    selection.files.push_back(PartName(model, part));
  }
  if (quant.empty() && models.size() > 1) {
    selection.notice = "using " + model.label + "; the choices are " + Choices(models);
  }
  return selection;
}

absl::StatusOr<Selection> SelectFolder(const std::set<std::string>& names,
                                       const FileSource& source) {
  Selection selection{.files = {std::begin(kRequiredFiles), std::end(kRequiredFiles)}};
  for (const char* name : kOptionalFiles) {
    if (names.contains(name)) selection.files.emplace_back(name);
  }
  if (!names.contains(kWeightIndex)) {
    selection.files.emplace_back(kSingleWeights);
    return selection;
  }
  ASSIGN_OR_RETURN(const std::string path, source(kWeightIndex));
  ASSIGN_OR_RETURN(const MappedFile index, MappedFile::Open(path));
  ASSIGN_OR_RETURN(const auto shard_of, InFile(kWeightIndex, ParseSafetensorsIndex(index.text())));
  std::set<std::string> shards;
  for (const auto& [tensor, shard] : shard_of) {
    if (shards.insert(shard).second) selection.files.push_back(shard);
  }
  return selection;
}

}  // namespace

absl::StatusOr<Selection> SelectFiles(const std::set<std::string>& names, const std::string& quant,
                                      const FileSource& source) {
  const bool folder =
      quant.empty() && (names.contains(kSingleWeights) || names.contains(kWeightIndex));
  ASSIGN_OR_RETURN(Selection selection,
                   folder ? SelectFolder(names, source) : SelectGguf(names, quant));
  for (const std::string& name : selection.files) {
    if (!names.contains(name)) return absl::NotFoundError(name + " is missing");
  }
  return selection;
}

}  // namespace yoke::hub
