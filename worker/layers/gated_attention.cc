#include "worker/layers/gated_attention.h"

#include "kernels/rowwise/row_op.h"

namespace yoke {

GatedAttention::GatedAttention(const ModelSource& source, const AttentionShare& share)
    : LayerBlock(source, share.norm),
      projections_(source.loader.LoadMatrices(
          {&share.query, &share.key, &share.value, &share.index.query, &share.index.key})),
      output_(source.loader.LoadMatrix(share.output)),
      query_norm_(source.loader.LoadVector(share.query_norm)),
      key_norm_(source.loader.LoadVector(share.key_norm)),
      rope_(source.rope),
      attention_{.query_stride = 2 * source.spec.head_width,
                 .heads = share.heads.size(),
                 .kv_heads = share.kv_heads.size(),
                 .group_size = source.spec.group_size(),
                 .first_in_group = share.heads.begin % source.spec.group_size(),
                 .scale = source.spec.attention_scale,
                 .entries = {.width = source.spec.head_width}},
      page_offset_bytes_(share.page_offset_bytes),
      index_(source.spec.index),
      index_share_(share.index),
      index_query_norm_(source.loader.LoadVector(share.index.query_norm)),
      index_key_norm_(source.loader.LoadVector(share.index.key_norm)) {}

IndexSearch GatedAttention::PrepareIndex(const Pass& pass, Workspace working, Rows projected,
                                         rowwise::PrepareHeads& heads) const {
  const int width = index_.head_width;
  const int ratio = index_share_.ratio;
  const History keys =
      pass.HistoryOf(index_share_.keys, ColumnsOf(projected, index_.heads * width));
  const Rows pooled = working.Take(width);
  pass.backend.Apply(pass.batch, rowwise::PoolBlocks{.input = keys, .ratio = ratio, .out = pooled});
  pass.Remember(keys);
  const Entries entries = {pass.KvAt(index_share_.page_offset_bytes), width, ratio};
  heads.Add({{projected, index_.heads, width}, true, index_query_norm_, rope_});
  heads.Add({{pooled, 1, width}, true, index_key_norm_, rope_, entries});
  return {.queries = projected, .heads = index_.heads, .keys = entries, .count = index_.chosen};
}

void GatedAttention::Run(const Pass& pass, Workspace working, Rows input, const Sum& out) const {
  Backend& backend = pass.backend;
  EntryAttention attention = attention_;
  attention.queries = working.Take(RowsOf(projections_));
  attention.entries.kv = pass.KvAt(page_offset_bytes_);
  backend.Project(pass.batch.rows, Norm(input), projections_, attention.queries);

  const int width = attention.entries.width;
  const int kv_heads = attention.kv_heads;
  const rowwise::Heads queries = {attention.queries, attention.heads, width,
                                  attention.query_stride};
  const Rows keys = ColumnsOf(attention.queries, projections_[0].rows);
  const Rows values = ColumnsOf(keys, kv_heads * width);
  rowwise::PrepareHeads heads = {.epsilon = epsilon_, .images = pass.images};
  heads.Add({queries, true, query_norm_, rope_});
  heads.Add({{keys, kv_heads, width}, true, key_norm_, rope_, attention.entries});
  heads.Add(
      {.heads = {values, kv_heads, width}, .entries = attention.entries, .first_table = kv_heads});
  const IndexSearch search =
      index_share_.ratio > 0
          ? PrepareIndex(pass, working, ColumnsOf(values, kv_heads * width), heads)
          : IndexSearch();
  backend.Apply(pass.batch, heads);
  if (pass.only_stores) return;
  if (search.count > 0) attention.selection = backend.Select(pass.batch, search);
  backend.AttendEntries(pass.batch, attention);

  rowwise::Heads gates = queries;
  gates.rows.data += width;
  const Operand results = backend.NewOperand(output_.columns);
  backend.Apply(pass.batch, rowwise::FinishHeads{.heads = queries, .gates = gates, .out = results});
  backend.ProjectInto(pass.batch.rows, results, output_, out);
}

}  // namespace yoke
