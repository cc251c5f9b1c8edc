// Each target feeds any bytes to one parser, and stops the process if a promise of its header
// fails.
#pragma once

#include <string>
#include <string_view>
#include <utility>

namespace yoke::fuzz {

void Gguf(std::string_view input);
void Safetensors(std::string_view input);
void Template(std::string_view input);
void TokenizerFile(std::string_view input);
void ToolCalls(std::string_view input);
void Schema(std::string_view input);
void Topology(std::string_view input);
void ImageFile(std::string_view input);

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
};

inline constexpr Target kTargets[] = {{"gguf", Gguf},           {"safetensors", Safetensors},
                                      {"template", Template},   {"tokenizer", TokenizerFile},
                                      {"tool_call", ToolCalls}, {"schema", Schema},
                                      {"topology", Topology},   {"image", ImageFile}};

bool IsJson(const std::string& text);

// What lies before the first zero byte, and what lies after it.
inline std::pair<std::string_view, std::string_view> SplitAtZero(std::string_view input) {
  const size_t zero = input.find('\0');
  if (zero == std::string_view::npos) return {input, {}};
  return {input.substr(0, zero), input.substr(zero + 1)};
}

}  // namespace yoke::fuzz
