#include "worker/runner/runner.h"

#include <algorithm>
#include <boost/pfr/core.hpp>

#include "worker/offload/expert_offload.h"
#include "worker/runner/binding.h"

namespace yoke {
namespace {

// The weights that an op reads first, where the program knows them.
std::optional<op::Matrix> FirstMatrixOf(const Op& any) {
  return std::visit(
      []<typename Kind>(const Kind& op) -> std::optional<op::Matrix> {
        if constexpr (requires { op.matrices; }) return op.matrices.front();
        if constexpr (requires { op.matrix; }) return op.matrix;
        if constexpr (std::is_same_v<Kind, op::GateStreams>) return op.down;
        if constexpr (std::is_same_v<Kind, op::SwiGlu>) return op.gate;
        if constexpr (std::is_same_v<Kind, op::Route>) return op.logits;
        return std::nullopt;
      },
      any);
}

// Has one method for each op, which queues its kernels.
class Runner {
 public:
  explicit Runner(const Pass& pass)
      : pass_(pass), backend_(pass.context.backend), batch_(pass.batch), bind_(pass) {}

  void RunAll(std::span<const Op> ops) {
    for (later_ = ops; !later_.empty();) {
      const Op& op = TakeOp();
      ExpectWeights();
      std::visit([this](const auto& each) { Run(each); }, op);
    }
  }

 private:
  const Op& TakeOp() { return std::exchange(later_, later_.subspan(1)).front(); }

  // Null if the op so many after the next is of another kind.
  template <typename Kind>
  const Kind* Next(size_t skipped = 0) const {
    return skipped < later_.size() ? std::get_if<Kind>(&later_[skipped]) : nullptr;
  }

  void ExpectWeights() const {
    for (const Op& op : later_) {
      const std::optional<op::Matrix> matrix = FirstMatrixOf(op);
      if (matrix) return backend_.ExpectWeights(yoke::BytesOf(bind_(*matrix)));
    }
    backend_.ExpectWeights({});
  }

  void Apply(const RowOp& op) const { backend_.Apply(batch_, op); }
  Operand NewOperand(op::Packed packed) { return packed_ = backend_.NewOperand(packed.width); }

  int64_t BytesOf(op::Rows rows) const { return int64_t{sizeof(float)} * batch_.rows * rows.width; }

  // Also leaves the ring buffer as it was at each checkpoint of the batch.
  void Save(const History& history) const {
    const int checkpoints = batch_.verify_checkpoints != nullptr
                                ? batch_.rows
                                : static_cast<int>(batch_.checkpoints.size());
    if (checkpoints > 0) {
      rowwise::CheckpointHistory op = {.history = history,
                                       .count = checkpoints,
                                       .verify_checkpoints = batch_.verify_checkpoints};
      std::ranges::copy(batch_.checkpoints, op.checkpoints);
      backend_.Apply({.rows = 1, .places = batch_.places}, op);
    }
    Apply(rowwise::SaveHistory{history});
  }

  template <typename Field>
  auto Argument(const Field& field) {
    if constexpr (std::is_arithmetic_v<Field>) {
      return field;
    } else if constexpr (std::is_same_v<Field, op::Packed>) {
      return NewOperand(field);
    } else {
      return bind_(field);
    }
  }

  // For an op whose fields are, in their order, the arguments of one row kernel.
  template <typename Kernel>
  void ApplyAs(const auto& op) {
    std::apply([this](const auto&... fields) { Apply(Kernel{Argument(fields)...}); },
               boost::pfr::structure_tie(op));
  }

  void Run(const op::LayerNormInPlace& op) { ApplyAs<rowwise::LayerNormInPlace>(op); }
  void Run(const op::SoftCap& op) { ApplyAs<rowwise::SoftCap>(op); }
  void Run(const op::Pack& op) { ApplyAs<rowwise::Pack>(op); }
  void Run(const op::PoolBlocks& op) { ApplyAs<rowwise::PoolBlocks>(op); }
  void Run(const op::WeighStreams& op) { ApplyAs<rowwise::WeighStreams>(op); }
  void Run(const op::JoinWithPrevious& op) { ApplyAs<rowwise::JoinWithPrevious>(op); }
  void Run(const op::Gelu& op) { ApplyAs<rowwise::Gelu>(op); }

  void Run(const op::Embed& op) const {
    backend_.Embed(batch_, pass_.tokens, bind_(op.table), op.first_token, op.scale, bind_(op.out));
  }

  void Run(const op::InsertImages& op) const { pass_.insert_images(bind_(op.rows)); }

  void Run(const op::Collective& op) const {
    Collectives& collectives = *pass_.context.collectives;
    if (op.is_for_unlike_devices && !collectives.joins_unlike_devices()) return;
    if (op.exchange.sums() && !op.has_term) Run(op::Clear{op.rows});
    const Rows rows = bind_(op.rows);
    const Rows residual = bind_(op.residual);
    // A fused all-reduce may round, and in the residual itself those errors would pile up.
    if (op.IsOfOutput() && collectives.FusedAllReduce(op.exchange, rows.data, residual.data,
                                                      batch_.rows * rows.width)) {
      return;
    }
    collectives.Run(op.exchange, rows.data, BytesOf(op.rows));
    if (!op.residual.empty()) Apply(rowwise::AddBiases{residual, rows.data, rows.width});
  }

  void Run(const op::Clear& op) const { backend_.Clear(bind_(op.out).data, BytesOf(op.out)); }

  void Run(const op::NormGemm& op) const {
    const Normed input = bind_(op.input);
    const auto matrices = bind_(op.matrices);
    const Rows out = bind_(op.out);
    const float* biases = bind_(op.bias);
    if (biases != nullptr && backend_.FuseBiases(batch_.rows, input, matrices, out, biases)) return;
    backend_.NormGemm(batch_.rows, input, matrices, out);
    if (biases != nullptr) Apply(rowwise::AddBiases{out, biases});
  }

  void Run(const op::Gemm& op) const {
    const Matrix matrix = bind_(op.matrix);
    const Sum sum = bind_(op.out);
    const float* biases = bind_(op.bias);
    if (biases != nullptr && backend_.FuseBiases(batch_.rows, packed_, matrix, sum, biases)) return;
    backend_.Gemm(batch_.rows, packed_, matrix, sum);
    if (biases != nullptr) Apply(rowwise::AddBiases{sum.rows, biases});
  }

  void Run(const op::BatchedGemm& op) const {
    backend_.BatchedGemm(batch_.rows, packed_, bind_(op.matrices), bind_(op.out));
  }

  void Run(const op::WriteStreams& op) {
    const rowwise::WriteStreams write = {bind_(op.streams), bind_(op.output), bind_(op.factors),
                                         op.mixes, op.keep};
    const auto* gate = Next<op::GateStreams>();
    if (gate == nullptr || op.mixes || !op.keep) return Apply(write);
    TakeOp();
    ExpectWeights();
    Run(*gate, write);
  }

  void Run(const op::GateStreams& op, const rowwise::WriteStreams& write = {}) {
    const GatedStreams all = {
        write,          bind_(op.streams), bind_(op.norm), op.epsilon,        op.rank,
        bind_(op.down), bind_(op.inject),  bind_(op.up),   bind_(op.factors), bind_(op.out)};
    if (backend_.FuseGatedStreams(batch_.rows, all)) return;
    const Rows low = bind_(op.low);
    const Rows gates = bind_(op.gates);
    const Rows injections =
        all.down.rows + all.inject.rows > op.rank ? ColumnsOf(low, op.rank) : Rows();
    if (write.output.data != nullptr) Apply(write);
    Apply(rowwise::NormStreams{all.streams, all.norm, op.epsilon, all.factors,
                               NewOperand({gates.width})});
    backend_.Gemm(batch_.rows, packed_, all.down, {low, false});
    if (all.inject.rows > 0) backend_.Gemm(batch_.rows, packed_, all.inject, {injections, false});
    Apply(rowwise::Pack{low, op.rank, 1 / static_cast<float>(op.streams.count),
                        NewOperand({all.up.columns})});
    backend_.Gemm(batch_.rows, packed_, all.up, {gates, false});
    Apply(rowwise::GateStreams{all.streams, all.norm, gates, injections, all.factors, all.out});
  }

  void Run(const op::SaveHistory& op) const { Save(bind_(op.history)); }

  void Run(const op::Attention& op) {
    if (op.IsFused()) return RunFused(op);
    PrepareHeads(op);
    if (op.is_output_used) Attend(op);
    if (op.window.length > 0) Save(bind_(op.window));
    if (op.sliding_window.length > 0) Save(bind_(op.sliding_window));
    if (!op.is_output_used) return;
    const int value_dim = op.values.count > 0 ? op.values.stride : op.head_dim;
    rowwise::FinishHeads finish = {.heads = bind_(op.queries, value_dim),
                                   .out = NewOperand(op.out)};
    if (op.values.count == 0) finish.rope = bind_(op.rope, op.head_dim);
    if (!op.gates.empty()) {
      finish.gates = {bind_(op.gates), op.queries.count, value_dim, op.queries.stride};
    }
    Apply(finish);
  }

  void RunFused(const op::Attention& op) {
    Attention attention = {.heads = op.queries.count,
                           .kv_heads = op.keys.count,
                           .head_dim = op.head_dim,
                           .group_size = op.group_size,
                           .first_in_group = op.first_in_group,
                           // RoPE rotates whole heads, so its magnitude only scales the scores.
                           .scale = op.scale * op.rope.magnitude * op.rope.magnitude,
                           .query_norm = bind_(op.queries.norm),
                           .key_norm = bind_(op.keys.norm),
                           .epsilon = op.epsilon,
                           .frequencies = bind_(op.rope.frequencies),
                           .pairs = op.rope.pairs};
    KvEntries cache = bind_(op.cache);
    const int64_t layer_bytes = op.cache.tables * cache.table_bytes();
    cache.kv.has_next_layer = op.cache.offset_bytes + 2 * layer_bytes <= cache.kv.page_stride_bytes;
    packed_ = backend_.FusedAttention(batch_, bind_(op.queries.rows), attention, cache.kv);
  }

  KvEntries EntriesOf(const op::Attention& op) const {
    KvEntries entries = bind_(op.cache);
    entries.width = op.head_dim;
    entries.sliding_window = bind_(op.sliding_window);
    return entries;
  }

  // One launch norms, rotates and stores all heads.
  void PrepareHeads(const op::Attention& op) const {
    rowwise::PrepareHeads prepare = {.epsilon = op.epsilon, .images = pass_.images};
    const auto add = [&](const op::Heads& heads, int head_dim, const KvEntries& entries) {
      if (heads.count == 0) return;
      prepare.Add({bind_(heads, head_dim), heads.is_normed, bind_(heads.norm),
                   heads.is_rotated ? bind_(op.rope, head_dim) : rowwise::Rope(), entries});
    };
    add(op.queries, op.head_dim, {});
    if (op.window.length > 0) {
      add({op.window.rows, 1, op.head_dim, true, op.window_norm}, op.head_dim, {});
    }
    add(op.keys, op.head_dim, EntriesOf(op));
    if (op.values.count > 0) {
      prepare.Add({.heads = bind_(op.values, op.values.stride),
                   .has_norm = op.values.is_normed,
                   .entries = EntriesOf(op),
                   .first_table = op.keys.count});
    }
    add(op.indexer.queries, op.indexer.cache.width, {});
    add(op.indexer.key, op.indexer.cache.width, bind_(op.indexer.cache));
    Apply(prepare);
  }

  TopKIndices Select(const op::Indexer& indexer, Rows spoiled) const {
    const auto recall = [&](op::Rows kept, int count, int block) {
      return TopKIndices{reinterpret_cast<const int32_t*>(bind_(kept).data), count,
                         indexer.cache.ratio * block, kept.width};
    };
    if (indexer.queries.count == 0) return recall(indexer.kept, indexer.top_k, 1);
    const auto choose = [&](op::Rows kept, int count, int block, TopKIndices within) {
      const TopKIndices chosen = backend_.IndexerTopK(
          batch_, {bind_(indexer.queries.rows), indexer.queries.count, bind_(indexer.weights),
                   bind_(indexer.cache), count, spoiled, block, within});
      if (!kept.empty()) Apply(rowwise::CopyIndices{chosen.keys, count, bind_(kept)});
      return chosen;
    };
    const auto& [count, block, kept, are_chosen_here] = indexer.candidates;
    if (are_chosen_here) choose(kept, count, block, {});
    return choose(indexer.kept, indexer.top_k, 1, recall(kept, are_chosen_here ? 0 : count, block));
  }

  void Attend(const op::Attention& op) const {
    SparseAttentionProblem attention = {.queries = bind_(op.queries.rows),
                                        .query_stride = op.queries.stride,
                                        .heads = op.queries.count,
                                        .kv_heads = std::max(op.keys.count, 1),
                                        .group_size = op.group_size,
                                        .first_in_group = op.first_in_group,
                                        .scale = op.scale,
                                        .sinks = bind_(op.sinks),
                                        .entries = EntriesOf(op),
                                        .keys_are_values = op.values.count == 0,
                                        .window = bind_(op.window)};
    if (op.indexer.top_k > 0) attention.selection = Select(op.indexer, attention.queries);
    backend_.SparseAttention(batch_, attention);
  }

  void Run(const op::GatedDeltaRule& op) {
    const DeltaRule rule = {bind_(op.convolved),     bind_(op.beta_alpha), op.key_heads,
                            op.value_heads,          op.head_dim,          bind_(op.state),
                            bind_(op.channel_alphas)};
    const rowwise::PrepareDelta prepare = {rule, bind_(op.convolution), bind_(op.decay_rates),
                                           bind_(op.alpha_bias), op.decay_limit};
    const Rows values = ColumnsOf(rule.heads, 2 * op.key_heads * op.head_dim);
    const rowwise::FinishHeads finish = {
        .heads = {values, op.value_heads, op.head_dim},
        .norm = bind_(op.norm),
        .epsilon = op.epsilon,
        .gates = {bind_(op.gates), op.value_heads, op.head_dim},
        .gates_by_silu = op.gates_by_silu,
        .out = NewOperand(op.out),
        .group = op.groups_output ? op.value_heads / op.key_heads : 1};
    if (backend_.FuseDeltaNet(batch_, prepare, finish)) {
      if (batch_.decode_rows == 0) Save(prepare.convolution.input);
      return;
    }
    Apply(prepare);
    Save(prepare.convolution.input);
    backend_.GatedDeltaRule(batch_, rule);
    Apply(finish);
  }

  void Run(const op::SwiGlu& op) {
    const Normed input = bind_(op.input);
    packed_ = backend_.GateUpGemm(batch_.rows, input, bind_(op.gate), bind_(op.up), op.activation);
    if (op.output_gate.empty()) return;
    Apply(rowwise::GateOperand{input, bind_(op.output_gate), packed_});
  }

  Router RouterOf(const op::Route& op) const {
    const ExpertSelection selection = {bind_(op.selection_bias),
                                       bind_.Table<int32_t>(op.hash_table), pass_.tokens};
    const Collectives* collectives = pass_.context.collectives;
    return {bind_(op.logits), op.rule,
            selection,        bind_(op.logit_bias),
            bind_(op.norm),   collectives != nullptr && collectives->joins_unlike_devices()};
  }

  // Runs `route`, which comes before the op so many after the next, and the routed and shared
  // experts that follow it, all on `input`. Returns false if the back end does not fuse them.
  bool RunWithSharedExpert(const op::Route& route, size_t skipped, const op::Normed& input) {
    const auto* routed = Next<op::Experts>(skipped);
    const auto* first = Next<op::SwiGlu>(skipped + 1);
    const auto* second = Next<op::Gemm>(skipped + 2);
    if (routed == nullptr || first == nullptr || second == nullptr || first->input != route.input ||
        second->out.rows != routed->out.rows) {
      return false;
    }
    SharedFfn shared = {bind_(first->gate), bind_(first->up), bind_(second->matrix),
                        first->activation, bind_(first->output_gate)};
    shared.down.scale *= second->out.scale;
    backend_.ExpectWeights(yoke::BytesOf(shared.down));
    const std::optional<Routing> routing =
        backend_.RouteWithShared(batch_, bind_(input), RouterOf(route),
                                 ShapeOfExperts(routed->slot, routed->activation), shared);
    if (!routing) return false;
    routing_ = *routing;
    later_ = later_.subspan(skipped + 3);
    ExpectWeights();
    RunExperts(*routed, input);
    return true;
  }

  // A copy that keeps a shared expert's input from the routed experts' output is needless if one
  // kernel writes both outputs. But ranks must route alike to the bit, so then all keep it.
  void Run(const op::RmsNorm& op) {
    const auto* route = Next<op::Route>();
    if (route != nullptr && pass_.context.collectives == nullptr &&
        route->input == op::Normed{.rows = op.out, .divides = false} &&
        RunWithSharedExpert(*route, 1, op.input)) {
      return;
    }
    ApplyAs<rowwise::Normalise>(op);
  }

  void Run(const op::Route& op) {
    if (!RunWithSharedExpert(op, 0, op.input))
      routing_ = backend_.Route(batch_, bind_(op.input), RouterOf(op));
  }

  void Run(const op::ForecastRouting& op) const {
    pass_.offload->Forecast(batch_, bind_(op.route.input), RouterOf(op.route));
  }

  void Run(const op::Experts& op) const { RunExperts(op, op.input); }

  void RunExperts(const op::Experts& op, const op::Normed& input) const {
    Experts experts = ShapeOfExperts(op.slot, op.activation);
    const auto add_tables = [&](ExpertPart& part, op::Vector op::ExpertTables::* table, int rows) {
      part.biases = bind_(op.biases.*table);
      part.bias_stride = rows;
      part.scales = bind_(op.scales.*table);
    };
    add_tables(experts.gate, &op::ExpertTables::gate, op.slot.gate.rows);
    add_tables(experts.up, &op::ExpertTables::up, op.slot.up.rows);
    add_tables(experts.down, &op::ExpertTables::down, op.slot.down.rows);
    if (op.table.empty()) {
      return pass_.offload->RunExperts(op.layer, batch_, bind_(input), routing_, experts,
                                       bind_(op.out));
    }
    experts.slots = bind_.Table<const std::byte*>(op.table);
    RunMoe(backend_, batch_, routing_, experts, bind_(op.out));
  }

  void Run(const op::AwaitExperts& op) const { pass_.offload->AwaitExperts(batch_, bind_(op.out)); }

  void Run(const op::AwaitNgrams& /*op*/) const { pass_.await_ngrams(); }

  void Run(const op::AddNgrams& op) const {
    const rowwise::Convolution convolution = bind_(op.convolution);
    Apply(rowwise::AddNgrams{bind_(op.streams), bind_(op.keys_and_value), bind_(op.key_norm),
                             bind_(op.stream_norm), bind_(op.convolution_norm), op.epsilon,
                             convolution.input.rows});
    if (convolution.taps == 0) return;
    Apply(rowwise::AddConvolution{convolution, bind_(op.streams.rows)});
    Save(convolution.input);
  }

  void Run(const op::GatherLogits& op) const {
    pass_.context.collectives->GatherColumns(op.to, batch_.rows, bind_(op.logits), op.shards);
  }

  void Run(const op::Sample& op) const {
    backend_.Sample(batch_.rows, batch_.places, bind_(op.logits), pass_.tokens, pass_.sampling,
                    pass_.sampled);
  }

  void Run(const op::AppendTokens& op) const {
    if (op.exchange.involves(pass_.context.rank)) {
      pass_.context.collectives->Run(op.exchange, pass_.sampled,
                                     batch_.rows * int64_t{sizeof(SampledToken)});
    }
    backend_.AppendTokens(batch_.rows, batch_.places, pass_.sampled, pass_.tokens);
  }

  void Run(const op::CutPatches& op) {
    rowwise::CutPatches cut = {.pixels = pass_.band.pixels,
                               .grid = pass_.band.grid,
                               .first = pass_.band.first,
                               .side = op.side,
                               .out = NewOperand(op.out)};
    std::ranges::copy(op.means, cut.means);
    std::ranges::copy(op.deviations, cut.deviations);
    Apply(cut);
  }

  void Run(const op::PlacePatches& op) const {
    Apply(rowwise::PlacePatches{bind_(op.table), op.side, pass_.band.grid, pass_.band.first,
                                bind_(op.out)});
  }

  void Run(const op::LayerNorm& op) {
    backend_.Apply({batch_.rows * (op.out.width / op.input.width)},
                   rowwise::LayerNorm{bind_(op.input), bind_(op.scales), bind_(op.biases),
                                      op.epsilon, NewOperand(op.out)});
  }

  void Run(const op::StorePatchHeads& op) const {
    Apply(rowwise::StorePatchHeads{bind_(op.qkv), bind_(op.biases), pass_.band.grid,
                                   pass_.band.first, pass_.band.heads});
  }

  void Run(const op::AttendPatches& /*op*/) {
    packed_ = backend_.AttendPatches(pass_.band.heads, pass_.band.first, batch_.rows);
  }

  const Pass& pass_;
  Backend& backend_;
  const Batch& batch_;
  const Binding bind_;
  std::span<const Op> later_;
  // The results that lie in the back end's scratch memory.
  Operand packed_;
  Routing routing_;
};

}  // namespace

Activations Activations::From(int first_row) const {
  const auto from = [=](Rows rows) { return Rows{RowOf(rows, first_row), rows.width}; };
  return {from(residual), from(working), from(carried), from(looked_up), from(output)};
}

void RunOps(std::span<const Op> ops, const Pass& pass) { Runner(pass).RunAll(ops); }

}  // namespace yoke
