#pragma once

namespace yoke {

// As in "0.1.0".
const char* Version();

}  // namespace yoke
