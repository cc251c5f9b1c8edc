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

// What a relative URI has in common with the absolute one.
std::string FileName(std::string_view uri) { return std::string(uri.substr(uri.rfind('/') + 1)); }

}  // namespace

References::References(const Json& root) : root_(root) { AddNames(root, &root); }

void References::AddNames(const Json& json, const Json* resource) {
  if (!json.is_structured()) return;
  for (const char* keyword : {"$anchor", "$dynamicAnchor"}) {
    const Json& anchor = MemberOf(json, keyword);
    if (anchor.is_string()) named_.emplace("#" + anchor.get<std::string>(), &json);
  }
  if (const Json& id = MemberOf(json, "$id"); id.is_string()) {
    std::string uri = id.get<std::string>();
    if (uri.ends_with('#')) uri.pop_back();
    if (!uri.starts_with('#')) resource = &json;
    const auto [file, is_unique] = files_.emplace(FileName(uri), &json);
    if (!is_unique) file->second = nullptr;
    named_[uri] = &json;
  }
  if (const Json& reference = MemberOf(json, "$ref"); reference.is_string() && resource != &root_) {
    resources_[&reference] = resource;
  }
  for (const Json& child : json) AddNames(child, resource);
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

const References::Json* References::Named(std::string_view name) const {
  if (const auto found = named_.find(std::string(name)); found != named_.end())
    return found->second;
  const auto file = files_.find(FileName(name));
  return file != files_.end() ? file->second : nullptr;
}

const References::Json* References::Follow(const Json& base, std::string_view pointer) {
  const Json* target = &base;
  for (const absl::string_view part :
       absl::StrSplit(absl::string_view(pointer.data(), pointer.size()), '/')) {
    const std::string name = absl::StrReplaceAll(part, {{"~1", "/"}, {"~0", "~"}});
    // A reference is a URI, but not every generator escapes it as one.
    const Json* child = Child(*target, name);
    target = child != nullptr ? child : Child(*target, PercentDecoded(name));
    if (target == nullptr) return nullptr;
  }
  return target;
}

const References::Json* References::Find(const Json& reference) {
  const std::string_view uri = reference.get_ref<const std::string&>();
  const size_t hash = std::min(uri.find('#'), uri.size());
  const auto resource = resources_.find(&reference);
  const Json* base = resource != resources_.end() ? resource->second : &root_;
  if (hash > 0) base = Named(uri.substr(0, hash));
  const std::string_view fragment = uri.substr(hash);
  if (base == nullptr || fragment.size() <= 1) return base;
  if (fragment[1] != '/') return Named(fragment);
  // Some generators give subschemas an $id, and still point from the root.
  const Json* target = Follow(*base, fragment.substr(2));
  return target != nullptr || hash > 0 ? target : Follow(root_, fragment.substr(2));
}

}  // namespace yoke
