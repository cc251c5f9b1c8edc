#include "common/program/builder.h"

#include <algorithm>

namespace yoke {
namespace {

using Form = WeightLoad::Form;

op::Matrix MatrixAt(int64_t offset_bytes, const TensorView& shape) {
  return {offset_bytes, shape.rows, shape.columns, shape.type, false, shape.scale};
}

}  // namespace

void ProgramBuilder::BeginSegment(const char* name, int layer) {
  program_.segments.push_back({name, layer, program_.ops.size()});
  layer_ = layer;
  working_ = 0;
}

int64_t ProgramBuilder::Place(WeightLoad load, int64_t bytes) {
  const TensorView& whole = load.source.whole;
  const auto [place, is_new] =
      placed_.try_emplace(WeightKey{whole.data, whole.rows, whole.columns, load.form, load.scale});
  if (is_new) {
    place->second = load.offset_bytes =
        (load.form == Form::kHostMatrix ? host_ : device_).Take(bytes);
    weights_.loads.push_back(std::move(load));
  }
  return place->second;
}

op::Matrix ProgramBuilder::Matrix(WeightSource source) {
  const TensorView shape = source.whole;
  if (shape.empty()) return {};
  return MatrixAt(Place({std::move(source), Form::kMatrix}, shape.bytes()), shape);
}

std::vector<op::Matrix> ProgramBuilder::Stack(const TensorView& stack, Interval matrices,
                                              int rows) {
  std::vector<op::Matrix> placed(matrices.size());
  for (int i = matrices.begin; op::Matrix & matrix : placed) {
    matrix = Matrix(stack.CutRows(Interval{0, rows} + rows * i++));
  }
  return placed;
}

op::Vector ProgramBuilder::Vector(WeightSource source, float scale) {
  const int64_t bytes = kWordBytes * source.whole.rows * source.whole.columns;
  if (bytes == 0) return {};
  scale *= source.whole.scale;
  return {Place({std::move(source), Form::kFloats, scale}, bytes)};
}

op::Vector ProgramBuilder::Integers(const TensorView& table) {
  if (table.empty()) return {};
  return {Place({table, Form::kIntegers}, table.bytes())};
}

op::Vector ProgramBuilder::Constants(std::span<const float> values) {
  auto known = std::ranges::find_if(
      constants_, [&](std::span<const float> each) { return std::ranges::equal(each, values); });
  if (known == constants_.end()) known = constants_.insert(known, values);
  return Vector(TensorView{
      .data = std::as_bytes(*known).data(), .rows = 1, .columns = static_cast<int>(known->size())});
}

op::Matrix ProgramBuilder::EmbeddingTable(const TensorView& table, bool prefers_host) {
  const auto is_placed = [&](Form form) {
    return placed_.contains(WeightKey{table.data, table.rows, table.columns, form, 1});
  };
  if (is_placed(Form::kMatrix) || (!prefers_host && !is_placed(Form::kHostMatrix))) {
    return Matrix(table);
  }
  op::Matrix matrix = MatrixAt(Place({table, Form::kHostMatrix}, table.bytes()), table);
  matrix.is_on_host = true;
  return matrix;
}

const ExpertShard& ProgramBuilder::Experts(ExpertShard shard, bool is_offloaded) {
  if (std::ssize(weights_.experts) <= layer_) weights_.experts.resize(layer_ + 1);
  ExpertShard& placed = weights_.experts[layer_];
  if (placed.slot.bytes > 0) return placed;
  const FfnWeights any = shard.all.front().Cut(shard.columns);
  Packer slot;
  const auto part = [&](const TensorView& view) { return MatrixAt(slot.Take(view.bytes()), view); };
  shard.slot = {part(any.gate), part(any.up), part(any.down), slot.bytes()};
  if (!is_offloaded) {
    shard.table = {device_.Take(std::ssize(shard.all) * int64_t{sizeof(void*)})};
    shard.slots_offset_bytes = device_.Take(shard.held.size() * slot.bytes());
  }
  return placed = shard;
}

std::vector<KeptTensor>::iterator ProgramBuilder::Kept(std::string_view name) {
  return std::ranges::find_if(
      kept_, [&](const KeptTensor& each) { return each.layer == layer_ && each.name == name; });
}

int64_t ProgramBuilder::Keep(std::string_view name, bool is_paged, int64_t bytes) {
  if (const auto known = Kept(name); known != kept_.end()) return known->offset_bytes;
  kept_.push_back({layer_, name, is_paged, (is_paged ? page_ : state_).Take(bytes), bytes});
  return kept_.back().offset_bytes;
}

op::PagedCache ProgramBuilder::PagedCache(std::string_view name, int tables, int width, int ratio) {
  const int64_t bytes = tables * KvBytes(kv_type_, PageEntries(ratio), width);
  return {Keep(name, true, bytes), tables, width, ratio};
}

ProgramBuilder::SharedCache ProgramBuilder::ShareCache(int source, std::string_view name, int width,
                                                       int ratio) {
  const int reader = std::exchange(layer_, source);
  const bool is_new = Kept(name) == kept_.end();
  const op::PagedCache cache = PagedCache(name, 1, width, ratio);
  int& writer = Kept(name)->writer;
  if (is_new) writer = reader;
  layer_ = reader;
  return {cache, writer == reader};
}

op::State ProgramBuilder::State(std::string_view name, int64_t floats) {
  return {Keep(name, false, kWordBytes * floats)};
}

op::History ProgramBuilder::History(std::string_view name, op::Rows rows, int width, int length) {
  return {rows, width, length, State(name, int64_t{width} * length)};
}

op::History ProgramBuilder::SlidingWindow(std::string_view name, int tables, int width,
                                          int length) {
  // A history is only ever copied, so its floats can carry halves or codes.
  const auto floats = static_cast<int>(tables * KvBytes(kv_type_, 1, width) / kWordBytes);
  return History(name, Rows(floats), floats, length);
}

op::Rows ProgramBuilder::UnpaddedRows(int width) {
  const op::Rows rows = {op::Buffer::kWorking, width, working_};
  working_ += width;
  program_.working_width = std::max(program_.working_width, working_);
  return rows;
}

void ProgramBuilder::Scoped(absl::FunctionRef<void()> emit) {
  const int before = working_;
  emit();
  working_ = before;
}

op::Rows ProgramBuilder::Project(const op::Normed& input,
                                 std::initializer_list<WeightSource> matrices, op::Vector bias) {
  std::vector<op::Matrix> placed;
  int width = 0;
  for (const WeightSource& matrix : matrices) {
    if (!matrix.whole.empty()) width += placed.emplace_back(Matrix(matrix)).rows;
  }
  const op::Rows out = Rows(width);
  Emit(op::NormGemm{input, std::move(placed), out, bias});
  return out;
}

WeightsLayout ProgramBuilder::TakeWeights() {
  weights_.bytes = device_.bytes();
  weights_.host_bytes = host_.bytes();
  return std::move(weights_);
}

}  // namespace yoke
