// The page at /, whose sources are in page/.
#pragma once

#include <string_view>

namespace yoke {

std::string_view StatusPage();

}  // namespace yoke
