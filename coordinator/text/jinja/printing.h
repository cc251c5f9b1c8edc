// Values as text, as Python writes them.
#pragma once

#include <string>
#include <string_view>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

// str(), except that an undefined value is empty.
void Print(const Value& value, TextBuilder& out);
// The same as a string value, which shares the contents of one that is a string already.
Value ToString(const Value& value);
Value Join(const Items& items, std::string_view separator);

std::string Repr(const Value& value);
std::string FloatRepr(double value);

}  // namespace yoke::jinja
