#include "coordinator/grammar/references.h"

#include <algorithm>
#include <charconv>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "coordinator/text/json_text.h"

namespace yoke {
namespace {

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    uint8_t byte = 0;
    const char* const digits = text.data() + i + 1;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

}  // namespace

References::References(const Json& root) : root_(root) { AddNames(root); }

void References::AddNames(const Json& json) {
  if (!json.is_structured()) return;
  for (const auto& [keyword, prefix] :
       {std::pair("$id", ""), {"$anchor", "#"}, {"$dynamicAnchor", "#"}}) {
    const Json& name = MemberOf(json, keyword);
    if (name.is_string()) named_.emplace(prefix + name.get<std::string>(), &json);
  }
  for (const Json& child : json) AddNames(child);
}

const References::Json* References::Child(const Json& parent, const std::string& name) {
  if (size_t index = 0; parent.is_array()) {
    return absl::SimpleAtoi(name, &index) && index < parent.size() ? &parent[index] : nullptr;
  }
  if (!parent.is_object()) return nullptr;
  auto& members = members_[&parent];
  if (members.empty()) {
    for (const auto& [key, value] : parent.get_ref<const Json::object_t&>()) members[key] = &value;
  }
  const auto found = members.find(name);
  return found != members.end() ? found->second : nullptr;
}

const References::Json* References::Find(std::string_view reference) {
  const auto named = [&](std::string_view name) {
    const auto found = named_.find(std::string(name));
    return found != named_.end() ? found->second : nullptr;
  };
  const size_t hash = std::min(reference.find('#'), reference.size());
  const Json* base = hash == 0 ? &root_ : named(reference.substr(0, hash));
  const std::string_view fragment = reference.substr(hash);
  if (base == nullptr || fragment.size() <= 1) return base;
  if (fragment[1] != '/') return named(fragment);
  const Json* target = base;
  const std::string pointer(fragment.substr(2));
  for (const absl::string_view part : absl::StrSplit(pointer, '/')) {
    const std::string name = absl::StrReplaceAll(part, {{"~1", "/"}, {"~0", "~"}});
    // A reference is a URI, but not every generator escapes it as one.
    const Json* child = Child(*target, name);
    target = child != nullptr ? child : Child(*target, PercentDecoded(name));
    if (target == nullptr) return nullptr;
  }
  return target;
}

}  // namespace yoke
