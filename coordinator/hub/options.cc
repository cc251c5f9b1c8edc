#include <cstdlib>
#include <fstream>

#include "absl/strings/ascii.h"
#include "coordinator/hub/hub.h"

namespace yoke {
namespace {

std::string Variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : fallback;
}

std::string PathVariable(const char* name, const std::string& fallback) {
  const std::string path = Variable(name, fallback);
  return path.starts_with("~/") ? Variable("HOME", ".") + path.substr(1) : path;
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  HubOptions options;
  options.endpoint = Variable("HF_ENDPOINT", "https://huggingface.co");
  while (options.endpoint.ends_with('/')) options.endpoint.pop_back();

  const std::string home =
      PathVariable("HF_HOME", Variable("XDG_CACHE_HOME", "~/.cache") + "/huggingface");
  options.cache_folder =
      PathVariable("HF_HUB_CACHE", Variable("HUGGINGFACE_HUB_CACHE", home + "/hub"));

  options.token = Variable("HF_TOKEN", Variable("HUGGING_FACE_HUB_TOKEN"));
  if (options.token.empty())
    std::ifstream(PathVariable("HF_TOKEN_PATH", home + "/token")) >> options.token;
  std::erase_if(options.token, absl::ascii_isspace);

  const std::string offline = absl::AsciiStrToUpper(Variable("HF_HUB_OFFLINE"));
  options.offline = offline == "1" || offline == "ON" || offline == "YES" || offline == "TRUE";
  return options;
}

}  // namespace yoke
