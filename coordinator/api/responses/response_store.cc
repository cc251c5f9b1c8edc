#include "coordinator/api/responses/response_store.h"

#include <algorithm>
#include <utility>

namespace yoke {
namespace {

size_t BytesOf(const StoredResponse& response) {
  constexpr size_t kBookkeepingBytes = 512;
  return response.input.size() + response.output.size() + kBookkeepingBytes;
}

}  // namespace

void ResponseStore::Add(StoredResponse response) {
  const size_t bytes = BytesOf(response);
  if (bytes > room_bytes_) return;
  Order added = {std::make_shared<const StoredResponse>(std::move(response))};
  const std::lock_guard lock(mutex_);
  by_id_.emplace(added.front()->id, added.begin());
  by_use_.splice(by_use_.end(), added);
  for (used_bytes_ += bytes; used_bytes_ > room_bytes_; by_use_.pop_front()) {
    used_bytes_ -= BytesOf(*by_use_.front());
    by_id_.erase(by_use_.front()->id);
  }
}

std::shared_ptr<const StoredResponse> ResponseStore::Find(const std::string& id) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return nullptr;
  by_use_.splice(by_use_.end(), by_use_, found->second);
  return by_use_.back();
}

std::optional<ResponseStore::Chain> ResponseStore::FindChain(const std::string& id) {
  Chain chain;
  for (const std::string* next = &id; !next->empty(); next = &chain.back()->previous_id) {
    if (chain.emplace_back(Find(*next)) == nullptr) return std::nullopt;
  }
  std::ranges::reverse(chain);
  return chain;
}

}  // namespace yoke
