#include "common/files/config.h"

#include "common/files/errors.h"
#include "common/files/mapped_file.h"

namespace yoke {
namespace {

absl::Status RefuseQuantised(const Metadata& config) {
  for (const auto& [key, value] : config.values()) {
    if (!key.starts_with("quantization_config.") && !key.starts_with("quantization.")) continue;
    const auto method = config.Text("quantization_config.quant_method");
    return Invalid("the checkpoint is quantised%s; use its BF16 or F16 original, or a GGUF file",
                   method.ok() ? " with " + Quoted(*method) : "");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Metadata> ReadConfig(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ASSIGN_OR_RETURN(Metadata config, InFile(path, Metadata::FromJson(file.text())));
  RETURN_IF_ERROR(InFile(path, RefuseQuantised(config)));
  return config;
}

}  // namespace yoke
