// The stored form of a node of the prefix tree. docs/conversations-on-disk.md describes it.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "common/base/op_limits.h"
#include "coordinator/prefix_cache/content_hash.h"

namespace yoke {

// Raise it whenever the same weights and tokens would give other bytes, as when a kernel's layout
// of its cache changes. Files of other versions are then never looked up, and age out.
inline constexpr uint32_t kNodeFileVersion = 1;

inline constexpr int64_t kNodeHeaderBytes = 72;

// A file bears this after its name until it is complete.
inline constexpr std::string_view kPartialSuffix = ".partial";

// A full KV page, or a checkpoint. The file's name holds all of this, so a listing gives the tree.
struct NodeName {
  static std::optional<NodeName> Parse(std::string_view file_name);
  std::string FileName() const;

  bool is_checkpoint() const { return tokens < kPageTokens; }
  auto operator<=>(const NodeName&) const = default;

  ContentHash parent;  // Of the last full page before the node, or else of the salt's root.
  int tokens = 0;      // Since then.
  ContentHash hash;
};

// Replaces `path` atomically with a file that only this user can read. Returns 0 or an errno. It
// does not sync, since a file that a power cut has spoiled fails its checksum.
int WriteNodeFile(const std::filesystem::path& path, const NodeName& name,
                  std::span<const std::byte> payload);

// Returns whether `path` is this user's and holds that node, intact and of just that size.
// `payload` is overwritten either way.
bool ReadNodeFile(const std::filesystem::path& path, const NodeName& name,
                  std::span<std::byte> payload);

}  // namespace yoke
