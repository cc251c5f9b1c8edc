#include <string>
#include <vector>

#include "absl/strings/str_join.h"
#include "common/model/family.h"

// Each name is defined by a file in this folder.
#define YOKE_FAMILIES(X) \
  X(kLlama)              \
  X(kQwen3)              \
  X(kQwen3Moe)           \
  X(kQwen3VlMoe)         \
  X(kQwen2)              \
  X(kQwen3Next)          \
  X(kGranite)            \
  X(kGranite4)           \
  X(kGraniteMoe)         \
  X(kQwen35)             \
  X(kQwen35Moe)          \
  X(kQwen4Exp)           \
  X(kDeepSeek4)          \
  X(kDeepSeek41)         \
  X(kGlm5Next)           \
  X(kEarlyGlm5Next)      \
  X(kGlm4Moe)            \
  X(kGptOss)             \
  X(kGemma4)

namespace yoke {

#define YOKE_DECLARE(family) extern const Family family;
YOKE_FAMILIES(YOKE_DECLARE)

absl::StatusOr<const Family*> FindFamily(const ModelFiles& files) {
  const bool gguf = files.format == ModelFormat::kGguf;
  ASSIGN_OR_RETURN(const std::string wanted,
                   files.metadata.Text(gguf ? "general.architecture" : "model_type"));
  std::vector<std::string> known;
#define YOKE_ADDRESS(family) &(family),
  for (const Family* family : {YOKE_FAMILIES(YOKE_ADDRESS)}) {
    const std::string_view name = gguf ? family->architecture : family->hugging_face.model_type;
    if (name.empty()) continue;
    if (name == wanted) return family;
    if (known.empty() || known.back() != name) known.emplace_back(name);
  }
  return Invalid("unknown architecture %s; Yoke runs %s%s", Quoted(wanted),
                 absl::StrJoin(known, ", "), gguf ? "" : ", and others from GGUF files");
}

}  // namespace yoke
