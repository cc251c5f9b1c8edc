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

  // Null if the target is not within the document. Takes time linear in `reference`.
  const Json* Find(std::string_view reference);

 private:
  void AddNames(const Json& json);
  const Json* Child(const Json& parent, const std::string& name);

  const Json& root_;
  std::unordered_map<std::string, const Json*> named_;  // By $id, or by "#" and the anchor.
  // An ordered object can only be searched from its start, which is too slow for large $defs.
  std::unordered_map<const Json*, std::unordered_map<std::string_view, const Json*>> members_;
};

}  // namespace yoke
