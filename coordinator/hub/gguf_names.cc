#include "coordinator/hub/gguf_names.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <optional>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"

namespace yoke::hub {
namespace {

namespace fs = std::filesystem;

// Quantising an encoder costs accuracy and saves little. A draft head's errors cost only speed.
const std::vector<std::string> kMmprojTypes = {"F16", "BF16", "F32", "Q8_0"};
const std::vector<std::string> kMtpTypes = {"Q8_0", "Q4_K_M", "Q4_0", "F16", "BF16"};

bool IsQuantName(const std::string& word) {
  for (const std::string_view prefix : {"Q", "IQ", "TQ", "F", "FP", "BF", "MXFP"}) {
    if (word.starts_with(prefix) && absl::ascii_isdigit(word[prefix.size()])) return true;
  }
  return false;
}

// An underscore parts words only before a quantisation, since those hold underscores themselves.
std::vector<std::string> WordsOf(const std::string& name) {
  std::string upper = absl::AsciiStrToUpper(name);
  bool is_in_quant = IsQuantName(upper);
  for (size_t i = 0; i < upper.size(); ++i) {
    const bool parts = absl::StrContains("-./", upper[i]) ||
                       (upper[i] == '_' && !is_in_quant && IsQuantName(upper.substr(i + 1, 8)));
    if (!parts) continue;
    upper[i] = '-';
    is_in_quant = IsQuantName(upper.substr(i + 1, 8));
  }
  return absl::StrSplit(upper, '-');
}

// "UD-IQ4_XS" for "Qwen3-30B-UD-IQ4_XS", or the stem itself if that names no quantisation.
std::string LabelOf(const std::string& stem) {
  const std::vector<std::string> words = WordsOf(stem);
  for (size_t i = words.size(); i-- > 0;) {
    if (IsQuantName(words[i]))
      return i > 0 && (words[i - 1] == "UD" || words[i - 1].ends_with("_UD")) ? "UD-" + words[i]
                                                                              : words[i];
  }
  return stem;
}

bool IsDrafterKind(const std::string& word) {
  return word == "DSPARK" || word == "DFLASH" || word == "EAGLE3";
}

// Importance matrices and other engines' drafters are GGUF files too. `base` is in lower case.
bool IsForOtherTools(const std::string& base) {
  if (base.starts_with("imatrix") || IsDrafterKind(WordsOf(base).front())) return true;
  // A model that was quantised with a matrix may have that ending as well.
  const auto is_quantised = [](const std::string& word) {
    return IsQuantName(word) && !word.starts_with("F") && !word.starts_with("BF");
  };
  return base.ends_with("imatrix.gguf") && std::ranges::none_of(WordsOf(base), is_quantised);
}

// The files of a kind of companion, or else the models.
std::vector<GgufModel> FindGgufs(const std::set<std::string>& names,
                                 std::optional<Companion> kind) {
  std::vector<GgufModel> models;
  std::set<std::string> stems;
  for (const std::string& name : names) {
    const std::string base = absl::AsciiStrToLower(name.substr(name.rfind('/') + 1));
    if (!name.ends_with(".gguf") || IsForOtherTools(base)) continue;
    std::optional<Companion> found;
    if (base.starts_with("mtp-")) found = Companion::kMtp;
    if (absl::StrContains(base, "mmproj")) found = Companion::kMmproj;
    GgufModel model = ModelOf(name);
    if (found == kind && stems.insert(model.stem).second) models.push_back(std::move(model));
  }
  return models;
}

// The words that two files' names share, apart from their types.
int64_t Likeness(const GgufModel& first, const GgufModel& second) {
  const std::vector<std::string> words = WordsOf(fs::path(second.stem).filename());
  return std::ranges::count_if(
      WordsOf(fs::path(first.stem).filename()), [&](const std::string& word) {
        return !IsQuantName(word) && word != "UD" && std::ranges::count(words, word) > 0;
      });
}

}  // namespace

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

std::vector<std::string> PartNames(const GgufModel& model) {
  std::vector<std::string> names;
  for (int part = 1; part <= std::max(model.parts, 1); ++part)
    names.push_back(PartName(model, part));
  return names;
}

std::vector<GgufModel> FindGgufModels(const std::set<std::string>& names) {
  return FindGgufs(names, std::nullopt);
}

bool MayBeDrafter(const GgufModel& model) {
  return std::ranges::any_of(WordsOf(fs::path(model.stem).filename()), IsDrafterKind);
}

std::vector<GgufModel> FindCompanions(const std::set<std::string>& names, Companion kind) {
  const std::vector<std::string>& types = kind == Companion::kMmproj ? kMmprojTypes : kMtpTypes;
  std::vector<GgufModel> files = FindGgufs(names, kind);
  std::ranges::stable_sort(
      files, {}, [&](const GgufModel& file) { return std::ranges::find(types, file.label); });
  return files;
}

std::vector<std::string> FoldersBeside(const GgufModel& model) {
  const fs::path own = fs::path(model.stem).parent_path();
  std::vector<std::string> folders;
  const auto add = [&](const fs::path& folder) {
    folders.insert(folders.end(), {folder, folder / "MTP", folder / "mtp"});
  };
  add(own);
  if (std::ranges::any_of(WordsOf(own.filename()), IsQuantName)) add(own.parent_path());
  return folders;
}

Companions CompanionsOf(const GgufModel& model, const std::set<std::string>& names,
                        Companion kind) {
  const std::vector<std::string> folders = FoldersBeside(model);
  const std::vector<GgufModel> models = FindGgufModels(names);
  std::vector<GgufModel> files = FindCompanions(names, kind);
  std::ranges::stable_sort(files, {},
                           [&](const GgufModel& file) { return -Likeness(file, model); });
  Companions companions;
  for (const GgufModel& file : files) {
    if (std::ranges::count(folders, fs::path(file.stem).parent_path().string()) == 0) continue;
    const bool is_foreign = std::ranges::any_of(models, [&](const GgufModel& other) {
      return Likeness(file, other) > Likeness(file, model);
    });
    (is_foreign ? companions.foreign : companions.likely).push_back(file);
  }
  return companions;
}

}  // namespace yoke::hub
