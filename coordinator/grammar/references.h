// Where a $ref leads.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <unordered_map>

namespace yoke {

// Follows JSON pointers, anchors and the $id of any subschema. Nothing is ever fetched.
class References {
 public:
  using Json = nlohmann::ordered_json;

  // `root` must outlive this.
  explicit References(const Json& root);

  // `reference` is a string within the document. Null if its target is not. Takes time linear in
  // the string.
  const Json* Find(const Json& reference);

 private:
  void AddNames(const Json& json, const Json* resource);
  const Json* Named(std::string_view name) const;
  const Json* Follow(const Json& base, std::string_view pointer);
  const Json* Child(const Json& parent, const std::string& name);

  const Json& root_;
  std::unordered_map<std::string, const Json*> named_;  // By $id, or by "#" and the anchor.
  // By the last segment of $id. Null where two have the same.
  std::unordered_map<std::string, const Json*> files_;
  // For each $ref below a subschema with an $id, the nearest such.
  std::unordered_map<const Json*, const Json*> resources_;
  // An ordered object can only be searched from its start, which is too slow for large $defs.
  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
};

}  // namespace yoke
