// What the names of GGUF files say about them.
#pragma once

#include <set>
#include <string>
#include <vector>

#include "coordinator/hub/hub.h"

namespace yoke::hub {

struct GgufModel {
  std::string stem;  // The path, without the part numbers and the extension.
  int parts = 0;     // Zero unless it is split.
  std::string label;
};

// `name` is that of any part.
GgufModel ModelOf(const std::string& name);

// `part` counts from 1.
std::string PartName(const GgufModel& model, int part);
std::vector<std::string> PartNames(const GgufModel& model);

std::vector<GgufModel> FindGgufModels(const std::set<std::string>& names);

// Whether its name mentions a kind of drafter, as the name of a model that has one may too.
bool MayBeDrafter(const GgufModel& model);

// Those of that kind, the better types first.
std::vector<GgufModel> FindCompanions(const std::set<std::string>& names, Companion kind);

// The folders that may hold a model's companions: its own, the one above if its own is named after
// a quantisation, and `MTP` in either.
std::vector<std::string> FoldersBeside(const GgufModel& model);

// Those in these folders, best first.
struct Companions {
  std::vector<GgufModel> likely;
  std::vector<GgufModel> foreign;  // Their names are more like another model's.
};
Companions CompanionsOf(const GgufModel& model, const std::set<std::string>& names, Companion kind);

}  // namespace yoke::hub
