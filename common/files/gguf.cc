#include "common/files/gguf.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "common/base/arithmetic.h"
#include "common/files/errors.h"

namespace yoke {
namespace {

// Real headers have about 10 MiB. The limit keeps a corrupt count in a huge file from taking all
// memory.
constexpr uint64_t kMaxHeaderBytes = 128 * kMib;
constexpr uint32_t kMaxDimensions = 4;

enum ValueKind : uint8_t {
  kUint8,
  kInt8,
  kUint16,
  kInt16,
  kUint32,
  kInt32,
  kFloat32,
  kBool,
  kString,
  kArray,
  kUint64,
  kInt64,
  kFloat64
};

// Reads the header from front to back. After the first failure it reads only zeros.
class Cursor {
 public:
  explicit Cursor(std::span<const std::byte> file) : file_(file) {}

  template <typename T>
  T Read() {
    T value{};
    if (Holds(1, sizeof(T))) std::memcpy(&value, Advance(sizeof(T)), sizeof(T));
    return value;
  }

  std::string ReadString() {
    const uint64_t bytes = ReadCount(1);
    return {reinterpret_cast<const char*>(Advance(bytes)), bytes};
  }

  // A number of items that follow, each of at least `item_bytes`.
  uint64_t ReadCount(uint64_t item_bytes) {
    const auto count = Read<uint64_t>();
    return Holds(count, item_bytes) ? count : 0;
  }

  uint64_t offset() const { return offset_; }
  const absl::Status& status() const { return status_; }
  bool has_met_end() const { return has_met_end_; }

 private:
  bool Holds(uint64_t count, uint64_t item_bytes) {
    if (!status_.ok()) return false;
    if (count > (file_.size() - offset_) / item_bytes) {
      has_met_end_ = count <= (kMaxHeaderBytes - offset_) / item_bytes;
      status_ = Invalid(
          "the file is truncated or corrupt: from byte %d, its header runs past the end at byte %d",
          offset_, file_.size());
    } else if (count > (kMaxHeaderBytes - offset_) / item_bytes) {
      status_ = Invalid("the file is corrupt: from byte %d, its header runs past the limit of %d",
                        offset_, kMaxHeaderBytes);
    }
    return status_.ok();
  }

  const std::byte* Advance(uint64_t bytes) {
    return file_.data() + std::exchange(offset_, offset_ + bytes);
  }

  std::span<const std::byte> file_;
  uint64_t offset_ = 0;
  absl::Status status_;
  bool has_met_end_ = false;  // Within a header that more bytes could complete.
};

// One value, or a list of them, each of at least `item_bytes`.
template <typename Read>
Metadata::Value ReadItems(Cursor& cursor, bool list, uint64_t item_bytes, const Read& read) {
  if (!list) return read();
  std::vector<decltype(read())> items(cursor.ReadCount(item_bytes));
  std::ranges::generate(items, read);
  return items;
}

template <typename Stored>
Metadata::Value ReadNumbers(Cursor& cursor, bool list) {
  using Wide = std::conditional_t<std::is_floating_point_v<Stored>, double, int64_t>;
  return ReadItems(cursor, list, sizeof(Stored),
                   [&] { return static_cast<Wide>(cursor.Read<Stored>()); });
}

absl::StatusOr<Metadata::Value> ReadValue(Cursor& cursor, const std::string& key) {
  auto kind = cursor.Read<uint32_t>();
  const bool list = kind == kArray;
  if (list) kind = cursor.Read<uint32_t>();
  switch (kind) {
    case kUint8:
      return ReadNumbers<uint8_t>(cursor, list);
    case kInt8:
      return ReadNumbers<int8_t>(cursor, list);
    case kUint16:
      return ReadNumbers<uint16_t>(cursor, list);
    case kInt16:
      return ReadNumbers<int16_t>(cursor, list);
    case kUint32:
      return ReadNumbers<uint32_t>(cursor, list);
    case kInt32:
      return ReadNumbers<int32_t>(cursor, list);
    case kUint64:
      return ReadNumbers<uint64_t>(cursor, list);
    case kInt64:
      return ReadNumbers<int64_t>(cursor, list);
    case kFloat32:
      return ReadNumbers<float>(cursor, list);
    case kFloat64:
      return ReadNumbers<double>(cursor, list);
    case kBool:
      return list ? ReadNumbers<uint8_t>(cursor, list)
                  : Metadata::Value(cursor.Read<uint8_t>() != 0);
    case kString:
      return ReadItems(cursor, list, sizeof(uint64_t), [&] { return cursor.ReadString(); });
    case kArray:
      return Invalid("the key %s holds lists of lists, which are not supported", Quoted(key));
    default:
      return Invalid("the file is corrupt: the key %s has the unknown kind %d", Quoted(key), kind);
  }
}

absl::StatusOr<Metadata> ReadMetadata(Cursor& cursor, uint64_t count) {
  Metadata metadata;
  for (uint64_t i = 0; i < count; ++i) {
    const std::string key = cursor.ReadString();
    ASSIGN_OR_RETURN(Metadata::Value value, ReadValue(cursor, key));
    RETURN_IF_ERROR(cursor.status());
    if (!metadata.Add(key, std::move(value))) {
      return Invalid("the file is corrupt: the key %s occurs twice", Quoted(key));
    }
  }
  return metadata;
}

absl::Status UnsupportedType(const std::string& tensor, uint32_t id) {
  static constexpr std::pair<uint32_t, const char*> kNames[] = {
      {9, "Q8_1"},      {15, "Q8_K"},  {24, "I8"},       {25, "I16"},
      {27, "I64"},      {28, "F64"},   {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"},
      {33, "Q4_0_8_8"}, {34, "TQ1_0"}, {35, "TQ2_0"},    {41, "Q1_0"}};
  for (const auto& [known_id, name] : kNames) {
    if (known_id != id) continue;
    return Invalid("tensor %s has the unsupported weight type %d (%s)", Quoted(tensor), id, name);
  }
  return Invalid("tensor %s has the unknown weight type %d", Quoted(tensor), id);
}

// A tensor whose bytes cannot be found until the header's length is known.
struct TensorEntry {
  std::string name;
  Tensor tensor;
  uint64_t offset = 0;
  uint64_t bytes = 0;
};

absl::StatusOr<TensorEntry> ReadTensorEntry(Cursor& cursor) {
  TensorEntry entry{.name = cursor.ReadString()};
  const auto dimensions = cursor.Read<uint32_t>();
  if (dimensions > kMaxDimensions) {
    return Invalid("the file is corrupt: tensor %s has %d dimensions", Quoted(entry.name),
                   dimensions);
  }
  std::vector<int64_t>& shape = entry.tensor.shape;
  for (uint32_t i = 0; i < dimensions; ++i) shape.insert(shape.begin(), cursor.Read<int64_t>());
  const auto type_id = cursor.Read<uint32_t>();
  entry.offset = cursor.Read<uint64_t>();
  RETURN_IF_ERROR(cursor.status());

  constexpr uint32_t kInt32TypeId = 26;
  entry.tensor.holds_integers = type_id == kInt32TypeId;
  const std::optional<WeightType> type =
      entry.tensor.holds_integers ? WeightType::kF32 : WeightTypeFromId(type_id);
  if (!type) return UnsupportedType(entry.name, type_id);
  entry.tensor.type = *type;
  ASSIGN_OR_RETURN(entry.bytes, TensorBytes(entry.name, *type, shape));
  return entry;
}

absl::StatusOr<Tensors> LocateTensors(std::vector<TensorEntry> entries,
                                      std::span<const std::byte> file, uint64_t header_bytes,
                                      uint64_t alignment) {
  constexpr uint64_t kMaxOffset = uint64_t{1} << 56;
  const uint64_t start = RoundUp(header_bytes, alignment);
  uint64_t end = 0;
  for (const TensorEntry& entry : entries) {
    if (entry.offset > kMaxOffset || entry.offset % alignment != 0) {
      return Invalid("the file is corrupt: tensor %s has the impossible offset %d",
                     Quoted(entry.name), entry.offset);
    }
    end = std::max(end, start + entry.offset + entry.bytes);
  }
  if (end > file.size()) {
    return Invalid("the file is truncated: it has %d bytes, but its tensors end at byte %d",
                   file.size(), end);
  }
  Tensors tensors;
  for (TensorEntry& entry : entries) {
    entry.tensor.bytes = file.subspan(start + entry.offset, entry.bytes);
    if (!tensors.emplace(entry.name, std::move(entry.tensor)).second) {
      return Invalid("the file is corrupt: tensor %s occurs twice", Quoted(entry.name));
    }
  }
  RETURN_IF_ERROR(CheckDisjoint(tensors));
  return tensors;
}

absl::Status ReadMagicAndVersion(Cursor& cursor) {
  const auto magic = cursor.Read<std::array<char, 4>>();
  RETURN_IF_ERROR(cursor.status());
  if (const std::string_view text(magic.data(), magic.size()); text != "GGUF") {
    return Invalid("not a GGUF file: it starts with %s", Quoted(text));
  }
  const auto version = cursor.Read<uint32_t>();
  RETURN_IF_ERROR(cursor.status());
  if (version == 2 || version == 3) return absl::OkStatus();
  if (version == __builtin_bswap32(3)) return Invalid("big-endian GGUF files are not supported");
  return Invalid("GGUF version %d is not supported, only 2 and 3", version);
}

absl::StatusOr<GgufContents> Parse(Cursor& cursor, std::span<const std::byte> file) {
  constexpr uint64_t kLeastTensorBytes = 24;
  constexpr uint64_t kLeastPairBytes = 13;
  RETURN_IF_ERROR(ReadMagicAndVersion(cursor));
  const uint64_t tensor_count = cursor.ReadCount(kLeastTensorBytes);
  const uint64_t pair_count = cursor.ReadCount(kLeastPairBytes);
  RETURN_IF_ERROR(cursor.status());

  GgufContents contents;
  ASSIGN_OR_RETURN(contents.metadata, ReadMetadata(cursor, pair_count));
  ASSIGN_OR_RETURN(const int64_t alignment, contents.metadata.Integer("general.alignment", 32));
  if (alignment <= 0 || alignment > (1 << 30) ||
      !std::has_single_bit(static_cast<uint64_t>(alignment))) {
    return Invalid("the file is corrupt: general.alignment is %d", alignment);
  }
  std::vector<TensorEntry> entries;
  for (uint64_t i = 0; i < tensor_count; ++i) {
    ASSIGN_OR_RETURN(entries.emplace_back(), ReadTensorEntry(cursor));
  }
  ASSIGN_OR_RETURN(contents.tensors,
                   LocateTensors(std::move(entries), file, cursor.offset(), alignment));
  return contents;
}

}  // namespace

absl::StatusOr<GgufContents> ParseGguf(std::span<const std::byte> file) {
  Cursor cursor(file);
  return Parse(cursor, file);
}

bool EndsWithinGgufHeader(std::span<const std::byte> start) {
  Cursor cursor(start);
  return !Parse(cursor, start).ok() && cursor.has_met_end();
}

}  // namespace yoke
