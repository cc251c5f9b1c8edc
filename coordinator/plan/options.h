// What a user may say about a plan. Each field is the command-line option of the same name.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace yoke {

inline constexpr int kMaxRanks = 16;
inline constexpr int kMaxParallel = 128;
inline constexpr int kMaxContext = 1 << 24;
inline constexpr int64_t kMaxMib = int64_t{1} << 30;

struct HostOptions {
  std::string name;
  std::string devices;
};

// The planner chooses whatever is not set, and checks the range of whatever is.
struct PlanOptions {
  std::string devices;  // "cpu", or GPUs by index or UUID, as in "0,2". May repeat a GPU.
  std::vector<HostOptions> hosts;  // Empty, or this host and those that have joined it.
  std::optional<int> ranks;
  bool auto_ranks = false;  // --ranks auto.
  std::optional<int> subset;
  std::string split = "auto";     // Or one of kSplits.
  std::string exchange = "auto";  // Or "nccl".
  std::optional<int> context;
  std::optional<int> parallel;
  std::optional<int64_t> vram_mib;                // For each rank.
  std::optional<int64_t> ram_mib;                 // For all ranks together.
  std::optional<int64_t> conversation_cache_mib;  // Likewise.
  std::optional<int> expert_cache_slots;          // For each rank.
  std::optional<int> cold_node;
  bool auto_cold_node = false;       // --cold-node auto.
  std::string prompt_path = "auto";  // Or a PathName.
  bool shares_machine = false;       // --instance.
  bool exact = false;
  bool kv_int8 = false;            // --kv int8.
  std::string speculate = "auto";  // Or "on" or "off".
  int image_tokens = 2048;  // Enough for 1920 by 1080 pixels. 0 leaves the vision encoder out.
};

}  // namespace yoke
