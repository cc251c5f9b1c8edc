#include "common/model/blocks/hyper_connections.h"

namespace yoke {
namespace {

// A block reads one while it writes the other.
constexpr const char* kLaggingWeights[] = {"mixer's weights", "FFN's weights"};

}  // namespace

void ReadStreamCount(ModelReader& file, ModelSpec& model) {
  model.streams = file.Within("hyper_connection.count", 2, kMaxResidualStreams);
}

Residual GatedHyperConnection(const LayerReader& part, StreamUse use) {
  const int count = part.model.streams;
  const int width = part.model.residual_width();
  const int rank = part.file.Count("hyper_connection.low_rank", kMaxWidth);
  const TensorView norms = part.Vectors("norm.weight", count);
  const TensorView up = part.Matrix("up.weight", width, rank);
  const auto [down, inject] =
      use == StreamUse::kRead
          ? std::array{part.Matrix("down.weight", rank, width), TensorView()}
          : part.Matrices("down_inject.weight", {{"down.weight", rank}, {"inject.weight", count}},
                          width);
  const float epsilon = part.model.norm_epsilon;
  const auto blend = [=](ProgramBuilder& builder, const op::Streams& streams,
                         op::StreamFactors factors, op::Rows out) {
    const bool is_joined = inject.empty() || inject.type == down.type;
    builder.Emit(op::GateStreams{
        streams, builder.Vector(norms), epsilon, rank,
        builder.Matrix(is_joined ? WeightSource::Join(Axis::kRows, {down, inject}) : down),
        is_joined ? op::Matrix() : builder.Matrix(inject), builder.Matrix(WeightSource::Padded(up)),
        builder.Rows(rank + inject.rows), builder.Rows(width), factors, out});
  };
  return {.blend = blend};
}

Residual SinkhornHyperConnection(const LayerReader& part, const TensorView& norm, StreamUse use,
                                 op::Rows given, op::Rows passed) {
  constexpr int kMaxIterations = 1000;
  const bool writes = use == StreamUse::kReadAndWrite;
  const int iterations = part.file.Count("hyper_connection.sinkhorn_iterations", kMaxIterations);
  const auto epsilon = static_cast<float>(part.file.Positive("hyper_connection.epsilon"));
  const int count = part.model.streams;
  const int outputs = writes ? (2 + count) * count : count;
  const TensorView matrix = part.Matrix("fn.weight", outputs, part.model.residual_width());
  const TensorView scales = part.Vector("scale.weight", writes ? 3 : 1);
  const TensorView bases = part.Vector("base.weight", outputs);
  const float norm_epsilon = part.model.norm_epsilon;
  const auto blend = [=](ProgramBuilder& builder, const op::Streams& streams,
                         op::StreamFactors factors, op::Rows out) {
    const op::Rows mixes = builder.Project({streams.rows, {}, norm_epsilon}, {matrix});
    builder.Emit(op::WeighStreams{streams, mixes, builder.Vector(scales), builder.Vector(bases),
                                  iterations, epsilon, writes ? factors : op::StreamFactors(), out,
                                  given, passed});
  };
  return {.norm = norm, .blend = blend, .mixes_streams = true};
}

Residual FixedBlend(const StreamWeights& weights, const TensorView& norm) {
  const auto blend = [=](ProgramBuilder& builder, const op::Streams& streams, op::StreamFactors,
                         op::Rows out) {
    builder.Emit(
        op::WeighStreams{.streams = streams, .bases = builder.Constants(weights), .out = out});
  };
  return {.norm = norm, .blend = blend};
}

void CarryLaggingWeights(ModelSpec& model) {
  for (const char* name : kLaggingWeights) model.Carry(name, model.streams);
}

Residual LaggingHyperConnection(const LayerReader& part, const TensorView& norm, bool is_ffn) {
  const op::Rows given = part.model.Carried(kLaggingWeights[is_ffn ? 1 : 0]);
  const op::Rows passed = part.model.Carried(kLaggingWeights[is_ffn ? 0 : 1]);
  Residual link = SinkhornHyperConnection(part, norm, StreamUse::kReadAndWrite, given, passed);
  if (!is_ffn && part.index == 0) {
    link.blend = [=, blend = link.blend](ProgramBuilder& builder, const op::Streams& streams,
                                         op::StreamFactors factors, op::Rows out) {
      builder.Emit(op::WeighStreams{.streams = streams,
                                    .bases = builder.Constants(kFirstStream),
                                    .out = out,
                                    .passed = given});
      blend(builder, streams, factors, out);
    };
  }
  if (is_ffn && part.index + 1 == std::ssize(part.model.layers)) {
    link.after_writing = [=](ProgramBuilder& builder, const op::Streams& streams) {
      builder.Emit(op::WeighStreams{.streams = streams, .out = streams.rows, .given = passed});
    };
  }
  return link;
}

}  // namespace yoke
