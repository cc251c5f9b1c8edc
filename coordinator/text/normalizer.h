#pragma once

#include <string>
#include <string_view>

namespace yoke {

// Unicode's normalization form C of `text`, which must be valid UTF-8. Time is close to linear even
// in a long run of combining marks.
std::string ToNfc(std::string_view text);

}  // namespace yoke
