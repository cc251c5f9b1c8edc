// What to tell someone who gives Yoke a flag of llama.cpp's.
#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace yoke {

// Names what takes the place of `argument`, such as "-ngl" or "--ctx-size=8192", if it is such a
// flag.
std::optional<std::string> AdviceOnForeignFlag(std::string_view argument);

}  // namespace yoke
