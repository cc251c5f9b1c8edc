// Which of a repository's files make up the model.
#pragma once

#include <functional>
#include <set>
#include <string>
#include <vector>

#include "common/base/status.h"
#include "coordinator/hub/hub.h"

namespace yoke::hub {

struct Selection {
  std::vector<std::string> files;  // With the weights last.
  std::string entry;               // The first part of a GGUF model; empty for a folder.
  std::string notice;              // For the user, if a choice was made for them.
};

// Gives the path on this machine of one of the repository's files.
using FileSource = std::function<absl::StatusOr<std::string>(const std::string&)>;

// With no `quant` it takes the safetensors checkpoint, or the only GGUF model, or a usual
// quantisation. Fails with NotFound, listing the choices or naming the missing file.
absl::StatusOr<Selection> SelectFiles(const std::set<std::string>& names, const std::string& quant,
                                      const FileSource& source);

// One of the GGUF models that SelectFiles chooses among.
struct Quantisation {
  std::string name;  // For after the colon.
  std::vector<std::string> files;
};

// Those whose parts are all there. None if a safetensors checkpoint would be taken.
std::vector<Quantisation> ListQuantisations(const std::set<std::string>& names);

// Like SelectFiles, for a companion without its model.
absl::StatusOr<Selection> SelectAlone(const std::set<std::string>& names, const std::string& quant,
                                      Companion kind);

// The parts of the best such file for the GGUF model `entry`, or none.
std::vector<std::string> SelectCompanion(const std::set<std::string>& names,
                                         const std::string& entry, Companion kind);

}  // namespace yoke::hub
