// Jinja's filters, tests and global functions, with Transformers' additions, and the methods of
// Python's types that leave their value unchanged.
#pragma once

#include <string_view>
#include <unordered_map>

#include "coordinator/text/jinja/value.h"

namespace yoke::jinja {

using Builtin = Value (*)(const Value& self, const Arguments& arguments);
using BuiltinTable = std::unordered_map<std::string_view, Builtin>;

// These fail if there is none of that name.
Value ApplyFilter(std::string_view name, const Value& value, const Arguments& arguments);
bool ApplyTest(std::string_view name, const Value& value, const Arguments& arguments);

// These are undefined if there is none of that name.
Value BindMethod(const Value& value, std::string_view name);
Value FindGlobal(std::string_view name);

// The filters that go over a list, for ApplyFilter.
const BuiltinTable& ListFilters();

// The entries that `dict(arguments)` has.
Entries EntriesFrom(const Arguments& arguments);

}  // namespace yoke::jinja
