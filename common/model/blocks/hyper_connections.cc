#include "common/model/blocks/hyper_connections.h"

#include "common/program/builder.h"

namespace yoke {
namespace {

class Gated final : public HyperConnection {
 public:
  Gated(const LayerReader& layer, const Prefix& names, StreamUse use)
      : epsilon_(layer.model.norm_epsilon) {
    ModelReader& file = layer.file;
    const int count = layer.model.streams;
    const int width = layer.model.residual_width();
    const int rank = file.Count("hyper_connection.low_rank", kMaxWidth);
    norm_ = file.Vectors(names("norm.weight"), count, layer.model.hidden);
    up_ = file.Matrix(names("up.weight"), width, rank);
    if (use == StreamUse::kRead) {
      down_inject_ = {file.Matrix(names("down.weight"), rank, width)};
    } else {
      down_inject_ = file.JoinedMatrices(
          names("down_inject.weight"),
          {{names("down.weight"), rank}, {names("inject.weight"), count}}, width);
    }
  }

  bool mixes() const override { return false; }

  void Read(ProgramBuilder& builder, const op::Streams& streams, op::Rows factors,
            op::Rows out) const override {
    const ProgramBuilder::Scope scope(builder);
    const auto& [down, inject] = down_inject_;
    const op::Vector norm = builder.Vector(norm_);
    const op::Rows low = builder.Rows(down.rows + inject.rows);
    const op::Rows injections = inject.empty() ? op::Rows() : low.From(down.rows);
    const op::Rows gates = builder.Rows(streams.rows.width);
    const op::Packed normed = {streams.rows.width};
    builder.Emit(op::NormStreams{streams, norm, epsilon_, factors, normed});
    if (inject.empty() || inject.type == down.type) {
      builder.Emit(
          op::Gemm{normed, builder.Matrix(WeightSource::JoinRows({down, inject})), {low, false}});
    } else {
      builder.Emit(op::Gemm{normed, builder.Matrix(down), {low, false}});
      builder.Emit(op::Gemm{normed, builder.Matrix(inject), {injections, false}});
    }
    const op::Matrix up = builder.Matrix(WeightSource::Padded(up_));
    const op::Packed activated = {up.columns};
    builder.Emit(op::Pack{low, down.rows, 1 / static_cast<float>(streams.count), activated});
    builder.Emit(op::Gemm{activated, up, {gates, false}});
    builder.Emit(op::GateStreams{streams, norm, gates, injections, factors, out});
  }

 private:
  float epsilon_;
  TensorView norm_, up_;
  std::array<TensorView, 2> down_inject_;
};

class Sinkhorn final : public HyperConnection {
 public:
  Sinkhorn(const LayerReader& layer, const Prefix& names, StreamUse use)
      : writes_(use == StreamUse::kReadAndWrite),
        iterations_(layer.file.Count("hyper_connection.sinkhorn_iterations", kMaxIterations)),
        epsilon_(static_cast<float>(layer.file.Positive("hyper_connection.epsilon"))),
        norm_epsilon_(layer.model.norm_epsilon) {
    const int count = layer.model.streams;
    const int mixes = writes_ ? (2 + count) * count : count;
    mixes_ = layer.file.Matrix(names("fn.weight"), mixes, layer.model.residual_width());
    scales_ = layer.file.Vector(names("scale.weight"), writes_ ? 3 : 1);
    bases_ = layer.file.Vector(names("base.weight"), mixes);
  }

  bool mixes() const override { return true; }

  void Read(ProgramBuilder& builder, const op::Streams& streams, op::Rows factors,
            op::Rows out) const override {
    const ProgramBuilder::Scope scope(builder);
    const op::Rows mixes = builder.Project({streams.rows, {}, norm_epsilon_}, {mixes_});
    builder.Emit(op::WeighStreams{streams, mixes, builder.Vector(scales_), builder.Vector(bases_),
                                  iterations_, epsilon_, writes_ ? factors : op::Rows(), out});
  }

 private:
  static constexpr int kMaxIterations = 1000;

  bool writes_;
  int iterations_;
  float epsilon_;
  float norm_epsilon_;
  TensorView mixes_, scales_, bases_;
};

}  // namespace

void ReadStreamCount(ModelReader& file, ModelSpec& model) {
  model.streams = file.Within("hyper_connection.count", 2, kMaxResidualStreams);
}

std::shared_ptr<const HyperConnection> GatedHyperConnection(const LayerReader& layer,
                                                            const std::string& prefix,
                                                            StreamUse use) {
  return std::make_shared<Gated>(layer, Prefix{prefix}, use);
}

std::shared_ptr<const HyperConnection> SinkhornHyperConnection(const LayerReader& layer,
                                                               const std::string& prefix,
                                                               StreamUse use) {
  return std::make_shared<Sinkhorn>(layer, Prefix{prefix}, use);
}

}  // namespace yoke
