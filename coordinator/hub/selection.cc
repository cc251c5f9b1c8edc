#include "coordinator/hub/selection.h"

#include <algorithm>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "common/files/errors.h"
#include "common/files/mapped_file.h"
#include "common/files/safetensors.h"
#include "coordinator/hub/gguf_names.h"

namespace yoke::hub {
namespace {

constexpr char kSingleWeights[] = "model.safetensors";
constexpr char kWeightIndex[] = "model.safetensors.index.json";
constexpr const char* kRequiredFiles[] = {"config.json", "tokenizer.json"};
constexpr const char* kOptionalFiles[] = {"generation_config.json", "tokenizer_config.json",
                                          "special_tokens_map.json", "chat_template.jinja",
                                          "additional_chat_templates/tool_use.jinja"};
constexpr const char* kUsualQuants[] = {"Q4_K_M", "Q4_K_XL", "Q4_K_S", "IQ4_XS", "Q4_0", "Q8_0"};

bool IsNamed(const GgufModel& model, const std::string& name) {
  return model.stem == name || PartName(model, 1) == name;
}

// Those with that label or file name, or failing that, with that label after "UD-".
std::vector<GgufModel> Matching(const std::vector<GgufModel>& models, const std::string& quant) {
  std::vector<GgufModel> matches;
  for (const std::string& label : {quant, "UD-" + quant}) {
    for (const GgufModel& model : models) {
      if (IsNamed(model, quant) || absl::EqualsIgnoreCase(model.label, label))
        matches.push_back(model);
    }
    if (!matches.empty()) break;
  }
  return matches;
}

std::string NameAmong(const std::vector<GgufModel>& models, const GgufModel& model) {
  return std::ranges::count(models, model.label, &GgufModel::label) == 1 ? model.label : model.stem;
}

std::string Choices(const std::vector<GgufModel>& models) {
  return absl::StrJoin(models, ", ", [&](std::string* out, const GgufModel& model) {
    *out += NameAmong(models, model);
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

std::vector<GgufModel> Candidates(const std::set<std::string>& names, const std::string& quant) {
  std::vector<GgufModel> models = FindGgufModels(names);
  if (!std::ranges::all_of(models, MayBeDrafter)) {
    std::erase_if(models, [&](const GgufModel& model) {
      return MayBeDrafter(model) && !IsNamed(model, quant);
    });
  }
  return models;
}

bool HasCheckpoint(const std::set<std::string>& names) {
  return names.contains(kSingleWeights) || names.contains(kWeightIndex);
}

absl::StatusOr<Selection> SelectGguf(const std::set<std::string>& names, const std::string& quant) {
  const std::vector<GgufModel> models = Candidates(names, quant);
  if (models.empty()) {
    return absl::NotFoundError(quant.empty() ? "there are no GGUF or safetensors weights"
                                             : "there are no GGUF files, so leave out :" + quant);
  }
  ASSIGN_OR_RETURN(const GgufModel model, ChooseGguf(models, quant));
  Selection selection{.files = PartNames(model), .entry = PartName(model, 1)};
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

absl::StatusOr<Selection> Complete(const std::set<std::string>& names, Selection selection) {
  for (const std::string& name : selection.files) {
    if (!names.contains(name)) return absl::NotFoundError(name + " is missing");
  }
  return selection;
}

}  // namespace

absl::StatusOr<Selection> SelectFiles(const std::set<std::string>& names, const std::string& quant,
                                      const FileSource& source) {
  const bool folder = quant.empty() && HasCheckpoint(names);
  ASSIGN_OR_RETURN(Selection selection,
                   folder ? SelectFolder(names, source) : SelectGguf(names, quant));
  return Complete(names, std::move(selection));
}

std::vector<Quantisation> ListQuantisations(const std::set<std::string>& names) {
  if (HasCheckpoint(names)) return {};
  const std::vector<GgufModel> models = Candidates(names, "");
  std::vector<Quantisation> list;
  for (const GgufModel& model : models) {
    if (!Complete(names, {.files = PartNames(model)}).ok()) continue;
    list.push_back({NameAmong(models, model), PartNames(model)});
  }
  return list;
}

absl::StatusOr<Selection> SelectAlone(const std::set<std::string>& names, const std::string& quant,
                                      Companion kind) {
  const std::vector<GgufModel> files = FindCompanions(names, kind);
  if (files.empty()) return absl::NotFoundError("there is no " + NameOf(kind) + " file");
  ASSIGN_OR_RETURN(const GgufModel file, quant.empty() ? files[0] : ChooseGguf(files, quant));
  return Complete(names, {.files = PartNames(file), .entry = PartName(file, 1)});
}

std::vector<std::string> SelectCompanion(const std::set<std::string>& names,
                                         const std::string& entry, Companion kind) {
  for (const GgufModel& file : CompanionsOf(ModelOf(entry), names, kind).likely) {
    if (Complete(names, {.files = PartNames(file)}).ok()) return PartNames(file);
  }
  return {};
}

}  // namespace yoke::hub
