// How a prompt is cut to keep a pipeline's stages busy. The cost model times the same cut.
#pragma once

#include <algorithm>

#include "common/base/arithmetic.h"

namespace yoke {

constexpr int FewestPipelinedRows(bool on_gpus) { return on_gpus ? 512 : 32; }

// Stages idle while a pipeline fills and drains, but small chunks leave each expert few rows.
constexpr int PipelinedRows(int prompt_rows, int stages, int fewest_rows) {
  constexpr int kChunksPerStage = 2;
  return std::max(DivideUp(prompt_rows, kChunksPerStage * stages), fewest_rows);
}

}  // namespace yoke
