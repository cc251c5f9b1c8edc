#include "worker/layers/compressed_attention.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

CompressedAttention::CompressedAttention(const ModelSource& source, const CompressedShare& share)
    : LayerBlock(source, share.norm),
      query_down_(source.loader.LoadMatrix(share.query_down)),
      query_norm_(source.loader.LoadVector(share.query_norm)),
      query_projections_(source.loader.LoadMatrices({&share.query_up, &share.index_query})),
      key_projections_(source.loader.LoadMatrices(
          {&share.kv, &share.compressor.value, &share.compressor.gate,
           &share.index_compressor.value, &share.index_compressor.gate, &share.index_weights})),
      key_norm_(source.loader.LoadVector(share.kv_norm)),
      output_up_(source.loader.LoadMatrix(share.output_up)),
      rope_(share.ratio > 0 ? source.compressed_rope : source.rope),
      attention_{.query_stride = source.spec.head_width,
                 .heads = share.heads.size(),
                 .group_size = share.heads.size(),
                 .scale = source.spec.attention_scale,
                 .sinks = source.loader.LoadVector(share.sinks),
                 .entries = {.width = source.spec.head_width},
                 .keys_are_values = true},
      ratio_(share.ratio),
      compressor_(Load(source.loader, share.compressor)),
      index_compressor_(Load(source.loader, share.index_compressor)),
      index_(source.spec.index),
      window_(share.window),
      open_blocks_(share.open_blocks) {
  for (const Placed& group : share.output_down)
    output_down_.push_back(source.loader.LoadMatrix(group));
}

CompressedAttention::Compressor CompressedAttention::Load(WeightLoader& loader,
                                                          const CompressorShare& share) {
  return {share.norm.source.columns, share.value.source.rows, loader.LoadVector(share.gate_bias),
          loader.LoadVector(share.norm), share.page_offset_bytes};
}

rowwise::Rope CompressedAttention::RopeAtEnd(int width) const {
  rowwise::Rope rope = rope_;
  rope.first = width - 2 * rope.count;
  return rope;
}

Entries CompressedAttention::Compress(const Pass& pass, const Compressor& compressor,
                                      const History& blocks, int first, Rows pooled,
                                      rowwise::PrepareHeads& heads) const {
  const int width = compressor.width;
  pass.backend.Apply(pass.batch,
                     rowwise::PoolBlocks{blocks, first, ratio_, compressor.projected > width,
                                         compressor.gate_bias, pooled});
  const Entries entries = {pass.KvAt(compressor.page_offset_bytes), width, ratio_};
  heads.Add({{pooled, 1, width}, true, compressor.norm, RopeAtEnd(width), entries});
  return entries;
}

void CompressedAttention::Run(const Pass& pass, Workspace working, Rows input,
                              const Sum& out) const {
  Backend& backend = pass.backend;
  const int rows = pass.batch.rows;
  EntryAttention attention = attention_;
  const int width = attention.entries.width;
  const Rows low = working.Take(query_down_.rows);
  const Rows keys = working.Take(RowsOf(key_projections_));
  attention.queries = working.Take(RowsOf(query_projections_));
  attention.window = pass.HistoryOf(window_, keys);
  backend.Project(rows, Norm(input), {&query_down_, 1}, low);
  backend.Project(rows, Norm(input), key_projections_, keys);
  backend.Project(rows, {low, query_norm_, epsilon_}, query_projections_, attention.queries);

  rowwise::PrepareHeads heads = {.epsilon = epsilon_};
  heads.Add({{attention.queries, attention.heads, width}, true, nullptr, RopeAtEnd(width)});
  heads.Add({{keys, 1, width}, true, key_norm_, RopeAtEnd(width)});
  const History blocks = pass.HistoryOf(open_blocks_, ColumnsOf(keys, width));
  if (ratio_ > 0)
    attention.entries = Compress(pass, compressor_, blocks, 0, working.Take(width), heads);
  IndexSearch search;
  if (const int index_width = index_compressor_.width; index_width > 0) {
    search = {ColumnsOf(attention.queries, attention.heads * width), index_.heads,
              ColumnsOf(blocks.rows, blocks.width),
              Compress(pass, index_compressor_, blocks, 2 * compressor_.projected,
                       working.Take(index_width), heads),
              index_.chosen};
    heads.Add(
        {.heads = {search.queries, index_.heads, index_width}, .rope = RopeAtEnd(index_width)});
  }
  if (ratio_ > 0) pass.Remember(blocks);
  backend.Apply(pass.batch, heads);
  if (pass.only_stores) return pass.Remember(attention.window);
  if (search.count > 0) attention.selection = backend.Select(pass.batch, search);
  backend.AttendEntries(pass.batch, attention);
  pass.Remember(attention.window);
  ProjectOut(pass, working, attention.queries, out);
}

void CompressedAttention::ProjectOut(const Pass& pass, Workspace working, Rows results,
                                     const Sum& out) const {
  Backend& backend = pass.backend;
  const int rows = pass.batch.rows;
  const int width = attention_.entries.width;
  const Operand groups = backend.NewOperand(output_down_.front().columns);
  backend.Apply(pass.batch, rowwise::FinishHeads{.heads = {results, attention_.heads, width},
                                                 .rope = RopeAtEnd(width),
                                                 .out = groups});
  const Rows low = working.Take(output_up_.columns);
  backend.ProjectEach(rows, groups, output_down_, low);
  const Operand joined = backend.NewOperand(low.width);
  backend.Apply(pass.batch, rowwise::Pack{.input = low, .width = low.width, .out = joined});
  backend.ProjectInto(rows, joined, output_up_, out);
}

}  // namespace yoke
