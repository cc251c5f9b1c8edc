// Turns an image into rows that take the place of embedded tokens.
#pragma once

#include <string_view>

#include "common/architectures/vision_layout.h"
#include "kernels/images.h"
#include "worker/layers/weight_loader.h"

namespace yoke {

class VisionEncoder {
 public:
  // `memory` is zeroed and has `layout.bytes`. It and the back end must outlive the encoder.
  VisionEncoder(Backend& backend, const VisionShape& shape, const VisionLayout& layout,
                WeightLoader& loader, std::byte* memory);

  // `pixels` are on the host. `out` gets a row for each token. Leaves the back end working in the
  // encoder's memory.
  void Encode(ImageGrid grid, std::string_view pixels, Rows out) const;

 private:
  struct Affine {
    Matrix matrix;
    const float* scales = nullptr;
    const float* biases = nullptr;
  };
  using Layer = VisionParts<Affine>::Layer;

  // Some consecutive patches of an image.
  struct Band {
    ImageGrid grid;
    int first;
    int rows;
    Rows residual;
  };

  template <typename Visit>
  void ForEachBand(ImageGrid grid, const Visit& visit) const;

  void Embed(const Band& band) const;
  void StoreHeads(const Band& band, const Layer& layer) const;
  void Attend(const Band& band, const Layer& layer) const;

  PatchHeads HeadsOf(ImageGrid grid) const;
  // The norm of the band's rows times `matrix`, whose rows may be as long as several of those.
  Rows Project(const Band& band, const Affine& norm, const Matrix& matrix) const;
  void ProjectInto(int rows, const Operand& input, const Affine& part, const Sum& sum) const;
  Operand Gelu(int rows, Rows input, const Affine& part, bool is_exact) const;

  Backend& backend_;
  VisionShape shape_;
  OpLimits limits_;
  VisionParts<Affine> weights_;
  uint8_t* pixels_;
  float* residual_;
  uint16_t* heads_;
  float* working_;
  std::byte* scratch_;
};

}  // namespace yoke
