#include "coordinator/cluster/fingerprint.h"

#include <google/protobuf/descriptor.h>
#include <xxhash.h>

#include <algorithm>
#include <map>
#include <span>
#include <type_traits>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/arithmetic.h"
#include "coordinator/service/version.h"

namespace yoke {
namespace {

using Hashes = std::map<std::string, uint64_t>;

constexpr size_t kBlockBytes = size_t{128} * 1024;
constexpr int64_t kBudgetBytes = 1024 * kMib;

// Of a number, a string or a list of either.
template <typename T>
uint64_t Hash(const T& value, uint64_t seed) {
  if constexpr (std::is_arithmetic_v<T>) {
    return XXH3_64bits_withSeed(&value, sizeof(value), seed);
  } else if constexpr (std::is_same_v<typename T::value_type, std::string>) {
    for (const std::string& text : value) seed = Hash(text, seed);
    return seed;
  } else {
    return XXH3_64bits_withSeed(value.data(), std::span(value).size_bytes(), seed);
  }
}

uint64_t HashOfDefinitions(const google::protobuf::FileDescriptor& file) {
  uint64_t hash = Hash(file.DebugString(), 0);
  for (int i = 0; i < file.dependency_count(); ++i) {
    hash = Hash(HashOfDefinitions(*file.dependency(i)), hash);
  }
  return hash;
}

void AddFiles(const ModelFiles& files, const std::string& owner, Hashes& hashes) {
  for (const auto& [key, value] : files.metadata.values()) {
    hashes[absl::StrCat(owner, " setting ", Quoted(key))] ^=
        std::visit([](const auto& content) { return Hash(content, 0); }, value);
  }
  int64_t total_bytes = 1;
  for (const auto& [name, tensor] : files.tensors) total_bytes += std::ssize(tensor.bytes);
  const size_t stride_bytes = kBlockBytes * DivideUp(total_bytes, kBudgetBytes);
  for (const auto& [name, tensor] : files.tensors) {
    uint64_t hash = Hash(tensor.shape, static_cast<uint64_t>(tensor.type));
    for (size_t at = 0; at < tensor.bytes.size(); at += stride_bytes) {
      hash = Hash(tensor.bytes.subspan(at, std::min(kBlockBytes, tensor.bytes.size() - at)), hash);
    }
    // Long names are cut short in quotes, and so may coincide.
    hashes[absl::StrCat(owner, " tensor ", Quoted(name))] ^= hash;
  }
  for (const MappedFile& file : files.mappings) file.ReleasePages();
}

}  // namespace

std::string ClusterVersion() {
  const uint64_t hash = HashOfDefinitions(*internal::Offer::descriptor()->file());
  return absl::StrFormat("%s (protocol %08x)", Version(), static_cast<uint32_t>(hash));
}

internal::ModelFingerprint FingerprintOf(const ModelSpec& model) {
  Hashes hashes;
  AddFiles(*model.files, "the", hashes);
  if (model.draft_head != nullptr && model.draft_head->files != model.files) {
    AddFiles(*model.draft_head->files, "the draft head's", hashes);
  }
  if (model.vision) AddFiles(*model.vision->files, "the vision encoder's", hashes);
  internal::ModelFingerprint fingerprint;
  for (const auto& [name, hash] : hashes) {
    internal::ModelFingerprint::Part& part = *fingerprint.add_parts();
    part.set_name(name);
    part.set_hash(hash);
  }
  return fingerprint;
}

std::optional<std::string> FindDifference(const internal::ModelFingerprint& wanted,
                                          const internal::ModelFingerprint& found) {
  const auto [want, have] = std::ranges::mismatch(
      wanted.parts(), found.parts(),
      [](const auto& a, const auto& b) { return a.name() == b.name() && a.hash() == b.hash(); });
  const bool wants_more = want != wanted.parts().end();
  const bool has_more = have != found.parts().end();
  if (!wants_more && !has_more) return std::nullopt;
  if (!has_more || (wants_more && want->name() < have->name())) return want->name() + " is missing";
  if (!wants_more || have->name() < want->name()) return have->name() + " is extra";
  return want->name() + " differs";
}

}  // namespace yoke
