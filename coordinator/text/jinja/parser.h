#pragma once

#include <string_view>

#include "coordinator/text/jinja/syntax.h"

namespace yoke::jinja {

// Accepts Jinja with the loop controls and Transformers' `generation` tag. Templates stand alone,
// so there is no inheritance and no importing. Throws Error.
Block Parse(std::string_view source);

}  // namespace yoke::jinja
