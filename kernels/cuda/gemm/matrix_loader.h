// Moves matrices from the model file into VRAM, and repacks them into planes on the way.
#pragma once

#include <array>

#include "kernels/cuda/launcher.h"
#include "kernels/operands.h"

namespace yoke::cuda {

class MatrixLoader {
 public:
  // Failures are recorded in `launcher`, which must outlive the loader.
  explicit MatrixLoader(Launcher& launcher);
  ~MatrixLoader();
  MatrixLoader(const MatrixLoader&) = delete;
  MatrixLoader& operator=(const MatrixLoader&) = delete;

  // See Backend::LoadMatrix.
  Matrix Load(const HostMatrix& source, std::byte* destination);

 private:
  // The host fills one of these while the GPU drains another.
  struct Stage {
    void* host = nullptr;
    cudaEvent_t drained = nullptr;
  };

  Launcher& launcher_;
  std::array<Stage, 2> stages_;
  size_t next_stage_ = 0;
};

}  // namespace yoke::cuda
