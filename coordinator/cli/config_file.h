// Files of lines like "context = 8192", whose keys are the names of options.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/base/status.h"

namespace yoke {

struct Setting {
  std::string place;  // As in "/etc/yoke/yoke.conf:3".
  std::string key;
  std::string value;
};

struct ConfigKey {
  bool may_repeat = false;
};
using ConfigKeys = std::map<std::string, ConfigKey>;

// Fails, naming the line, on bad syntax, a key that repeats and may not, a version other than 1, or
// a key that is not among `keys`; then it also names the nearest of those.
absl::StatusOr<std::vector<Setting>> ReadConfigFile(const std::string& path,
                                                    const ConfigKeys& keys);

}  // namespace yoke
