#include "common/files/safetensors.h"

#include <cstring>
#include <limits>
#include <nlohmann/json.hpp>

#include "common/files/errors.h"
#include "common/files/json.h"
#include "common/files/metadata.h"

namespace yoke {
namespace {

using nlohmann::json;

// The member `key` of `entry`, if that is a short list of sizes.
std::optional<std::vector<int64_t>> ReadSizes(const json& entry, const char* key) {
  constexpr size_t kMaxSizes = 8;
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array() || list->size() > kMaxSizes) return std::nullopt;
  std::vector<int64_t> sizes;
  for (const json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    sizes.push_back(item.get<int64_t>());
  }
  return sizes;
}

absl::StatusOr<WeightType> ReadType(const std::string& name, const std::string& dtype) {
  for (const WeightFormat& format : kWeightFormats) {
    if (IsWideFloat(format.type) && dtype == format.name) return format.type;
  }
  return Invalid(
      "tensor %s has the unsupported weight type %s; safetensors must hold BF16, F16 or F32",
      Quoted(name), Quoted(dtype));
}

absl::StatusOr<Tensor> ReadTensor(const std::string& name, const json& entry,
                                  std::span<const std::byte> file, uint64_t data_start) {
  const auto dtype = entry.find("dtype");
  const auto shape = ReadSizes(entry, "shape");
  const auto offsets = ReadSizes(entry, "data_offsets");
  if (dtype == entry.end() || !dtype->is_string() || !shape || !offsets || offsets->size() != 2) {
    return Invalid("the file is corrupt: tensor %s lacks a valid dtype, shape or data_offsets",
                   Quoted(name));
  }
  ASSIGN_OR_RETURN(const WeightType type, ReadType(name, dtype->get<std::string>()));
  ASSIGN_OR_RETURN(const int64_t bytes, TensorBytes(name, type, *shape));
  const int64_t begin = offsets->front();
  const int64_t end = offsets->back();
  if (end - begin != bytes) {
    return Invalid("the file is corrupt: tensor %s of shape %s needs %d bytes, but has %d",
                   Quoted(name), ShapeText(*shape), bytes, end - begin);
  }
  if (data_start + end > file.size()) {
    return Invalid("the file is truncated: it has %d bytes, but tensor %s ends at byte %d",
                   file.size(), Quoted(name), data_start + end);
  }
  return Tensor{type, *shape, file.subspan(data_start + begin, bytes)};
}

}  // namespace

absl::StatusOr<Tensors> ParseSafetensors(std::span<const std::byte> file) {
  uint64_t header_bytes = 0;
  constexpr size_t kPrefixBytes = sizeof(header_bytes);
  if (file.size() >= kPrefixBytes) std::memcpy(&header_bytes, file.data(), kPrefixBytes);
  if (file.size() < kPrefixBytes || header_bytes > file.size() - kPrefixBytes) {
    return Invalid("the file is truncated or corrupt: its header runs past the end at byte %d",
                   file.size());
  }
  const auto* text = reinterpret_cast<const char*>(file.data()) + kPrefixBytes;
  ASSIGN_OR_RETURN(const json header, ParseJsonObject({text, header_bytes}));

  Tensors tensors;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    ASSIGN_OR_RETURN(tensors[name], ReadTensor(name, entry, file, kPrefixBytes + header_bytes));
  }
  RETURN_IF_ERROR(CheckDisjoint(tensors));
  return tensors;
}

bool EndsWithinSafetensorsHeader(std::span<const std::byte> start) {
  constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
  uint64_t header_bytes = 0;
  if (start.size() < sizeof(header_bytes)) return true;
  std::memcpy(&header_bytes, start.data(), sizeof(header_bytes));
  return header_bytes <= kMaxHeaderBytes && start.size() < sizeof(header_bytes) + header_bytes;
}

absl::StatusOr<std::map<std::string, std::string>> ParseSafetensorsIndex(std::string_view text) {
  ASSIGN_OR_RETURN(const json index, ParseJsonObject(text));
  const auto weight_map = index.find("weight_map");
  if (weight_map == index.end() || !weight_map->is_object() || weight_map->empty()) {
    return Invalid("the index has no \"weight_map\"");
  }
  std::map<std::string, std::string> shards;
  for (const auto& [name, entry] : weight_map->items()) {
    const std::string shard = entry.is_string() ? entry.get<std::string>() : "";
    const auto unfit = [](unsigned char letter) { return letter == '/' || letter < ' '; };
    if (shard.empty() || std::ranges::any_of(shard, unfit)) {
      return Invalid("the index puts tensor %s in %s, which is no file of this folder",
                     Quoted(name), Quoted(shard));
    }
    shards[name] = shard;
  }
  return shards;
}

}  // namespace yoke
