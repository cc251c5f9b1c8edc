#pragma once

#include <string>

#include "coordinator/text/jinja/syntax.h"

namespace yoke::jinja {

// Runs a template, within the calling thread's Budget. The keys of `variables` are strings, and of
// two that are equal the later counts. Throws Error.
std::string Render(const Block& block, const Entries& variables);

}  // namespace yoke::jinja
