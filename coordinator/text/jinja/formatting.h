// Python's two kinds of format string.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// `format % values`
std::string PercentFormat(std::string_view format, const Value& values);
// `format.format(arguments)`
std::string BraceFormat(std::string_view format, const Arguments& arguments);

}  // namespace yoke::jinja
