// The host's copy of a rank's experts: in the hot pool, the cold pool or the model's file. An
// expert's id is its number in its layer plus the experts of all layers before.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "kernels/cpu/thread_pool.h"
#include "worker/offload/expert_offload.h"
#include "worker/offload/file_reader.h"

namespace yoke {

enum class Tier : uint8_t { kVram, kHot, kCold, kFile };

void CountBytes(Tier tier, int64_t bytes, v1::ExpertTraffic& traffic);

class HostExpertStore {
 public:
  struct Layer {
    Interval held, shared;  // As numbered in the layer.
    int first_id = 0;
    int64_t slot_bytes = 0;
    Experts shape;
    int format = 0;  // As MissRequest::format.
  };

  // Fills the pools on `threads`. Loading those of kVram is left to the caller.
  static absl::StatusOr<HostExpertStore> Load(const OffloadSource& source,
                                              std::shared_ptr<cpu::ThreadPool> threads);

  int ids() const { return static_cast<int>(tiers_.size()); }
  cpu::ThreadPool& threads() const { return *threads_; }
  int hidden() const { return hidden_; }
  int layer_experts() const { return layer_experts_; }
  const std::vector<Layer>& layers() const { return layers_; }
  const Layer& LayerOf(int id) const { return layers_[id / layer_experts_]; }

  // The held experts, most popular first, and the part of all rows that has chosen each id.
  const std::vector<int>& ranking() const { return ranking_; }
  const std::vector<float>& popularity() const { return popularity_; }

  Tier TierOf(int id) const { return tiers_[id]; }
  // The expert as a source for Ops::FetchExperts, or null if it is not in page-locked RAM.
  const std::byte* Locked(int id) const { return locked_[id]; }
  // Likewise for a CopyStream, which takes the host's address of the same bytes.
  const std::byte* LockedOnHost(int id) const {
    return locked_[id] != nullptr ? weights_[id].gate.data : nullptr;
  }
  // The layer's shape, with its experts as `hosted`. Those of kVram are read from the file.
  Experts Hosted(const Layer& layer) const;

  // Copies each of `ids` into its slot in RAM, in the file's block layout.
  void Copy(std::span<const int> ids, std::span<std::byte* const> slots) const;
  // Likewise for one, without the pool's threads, so any thread may call it.
  void CopyAlone(int id, std::byte* slot) const;
  // Reads each of `ids`, which are of kFile, into the place of one of `victims`, which is of the
  // same layer, lies in a pool and is left to the file. Nothing may be reading any of them.
  void Replace(std::span<const int> victims, std::span<const int> ids);
  // Whether some held experts are of kFile. Copies then read the disk past the page cache.
  bool lacks_ram() const { return reader_ != nullptr; }
  // Any thread may call it. After a failure, copies are void.
  absl::Status status() const { return lacks_ram() ? reader_->status() : absl::OkStatus(); }
  // Fills a slot on the device, from wherever the expert lies.
  void LoadSlot(Backend& backend, int id, std::byte* slot) const;
  // Has the operating system start to read the layer's experts of kFile that lie in `range`.
  void ReadAhead(const Layer& layer, Interval range) const;
  // Whether a step with so many `choices` will use most of a layer's experts.
  bool UsesMost(int choices) const { return choices > layer_experts_; }
  // If so, reads ahead in the layer after `layer`.
  void ReadAheadAfter(const Layer& layer, int choices) const;

 private:
  HostExpertStore(const OffloadSource& source, std::shared_ptr<cpu::ThreadPool> threads);

  bool UsesReader(int id) const;
  int Pieces(int id) const;
  void CopyPiece(int id, std::byte* slot, int piece) const;
  void PutInSlot(int id, const std::byte* slot, const std::byte* locked);
  void Rank(std::span<const int64_t> uses);
  void Assign(const v1::ExpertTiers& sizes);
  absl::Status FillPool(const OffloadSource& source, Tier tier, const std::string& name, int node);

  std::shared_ptr<const ModelFiles> files_;
  std::unique_ptr<FileReader> reader_;
  std::shared_ptr<cpu::ThreadPool> threads_;
  int hidden_;
  int layer_experts_;
  std::vector<Layer> layers_;
  std::vector<int> ranking_;
  // By id.
  std::vector<float> popularity_;
  std::vector<Tier> tiers_;
  std::vector<HostExpert> in_file_;
  std::vector<HostExpert> weights_;  // The same, or else in a pool.
  std::vector<const std::byte*> locked_;
};

}  // namespace yoke
