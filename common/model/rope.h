// Rotary position embeddings (RoPE), and their frequencies under each kind of scaling.
#pragma once

#include <vector>

#include "common/model/model_reader.h"
#include "common/program/builder.h"

namespace yoke {

struct Rope {
  std::vector<float> frequencies;       // Radians per position, scaled: one for each rotated pair.
  float magnitude = 1;                  // Of the rotated values.
  double context = 0;                   // That YaRN extends the model to.
  int row_pairs = 0, column_pairs = 0;  // See op::Rope.

  int rotary_dim() const { return 2 * static_cast<int>(frequencies.size()); }
  op::Rope Place(ProgramBuilder& builder, RopePairs pairs) const;
};

// As the settings describe it. What Yoke cannot run fails the reader. `truncates` is whether YaRN's
// ramp starts and ends at whole pairs, where no setting says.
Rope ReadRope(ModelReader& reader, int head_dim, bool truncates = true);

// For a model that takes images. The vision encoder's reader checks the setting.
void ReadMropeSections(ModelReader& reader, Rope& rope);

// For a block that departs from the settings.
double ReadRopeBase(ModelReader& reader);
Rope PlainRope(int rotary_dim, double base);
// With YaRN or Llama 3's scaling where the model has it.
Rope ReadScaledRope(ModelReader& reader, int rotary_dim, double base, bool truncates = true);

}  // namespace yoke
