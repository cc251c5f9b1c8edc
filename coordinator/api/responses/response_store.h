// The items of recent responses, which later requests of the Responses API may refer to.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

namespace yoke {

struct StoredResponse {
  std::string id;
  std::string previous_id;    // May be empty.
  std::string input, output;  // JSON arrays of this response's own items.
};

// Lies in memory, and forgets the least recently used first. Any thread may call it.
class ResponseStore {
 public:
  using Chain = std::vector<std::shared_ptr<const StoredResponse>>;

  explicit ResponseStore(size_t capacity_bytes = size_t{64} << 20) : room_bytes_(capacity_bytes) {}

  // One that exceeds the capacity is not kept.
  void Add(StoredResponse response);
  // Null if it is not there.
  std::shared_ptr<const StoredResponse> Find(const std::string& id);
  // The response and all before it, oldest first. Nothing if any is gone.
  std::optional<Chain> FindChain(const std::string& id);

 private:
  using Order = std::list<std::shared_ptr<const StoredResponse>>;

  std::mutex mutex_;  // Guards the rest.
  Order by_use_;      // Least recent first.
  std::unordered_map<std::string, Order::iterator> by_id_;
  size_t room_bytes_;
  size_t used_bytes_ = 0;
};

}  // namespace yoke
