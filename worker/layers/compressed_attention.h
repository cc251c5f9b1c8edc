// Attention with one vector for key and value: to a window of tokens, and to entries that each pool
// a block of them. An index may choose among the entries.
#pragma once

#include <vector>

#include "worker/layers/layer_block.h"

namespace yoke {

class CompressedAttention final : public LayerBlock {
 public:
  CompressedAttention(const ModelSource& source, const CompressedShare& share);

  void Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const override;

 private:
  struct Compressor {
    int width = 0;      // Of an entry; 0 if the layer has no such compressor.
    int projected = 0;  // Its values, and as many gates.
    const float* gate_bias = nullptr;
    const float* norm = nullptr;
    int64_t page_offset_bytes = 0;
  };

  static Compressor Load(WeightLoader& loader, const CompressorShare& share);
  rowwise::Rope RopeAtEnd(int width) const;
  // Pools the blocks that end in this batch, and has `heads` store them.
  Entries Compress(const Pass& pass, const Compressor& compressor, const History& blocks, int first,
                   Rows pooled, rowwise::PrepareHeads& heads) const;
  void ProjectOut(const Pass& pass, Workspace working, Rows results, const Sum& out) const;

  Matrix query_down_;
  const float* query_norm_;
  std::vector<Matrix> query_projections_;  // The heads, and the index's heads.
  // The key, each compressor's values and gates, and the weights of the index's heads.
  std::vector<Matrix> key_projections_;
  const float* key_norm_;
  std::vector<Matrix> output_down_;
  Matrix output_up_;
  rowwise::Rope rope_;
  EntryAttention attention_;
  int ratio_;
  Compressor compressor_, index_compressor_;
  IndexShape index_;
  HistoryShare window_, open_blocks_;
};

}  // namespace yoke
