// What turns requests for one model into tokens. It needs no ranks.
#pragma once

#include <memory>

#include "coordinator/chat/text_model.h"
#include "coordinator/service/constraint.h"
#include "coordinator/service/message_images.h"

namespace yoke {

// It outlives the model's engines, so requests are checked and tokenized while another model has
// the GPUs, and compiled grammars survive a swap.
struct Frontend {
  TextModel text;
  ImageInput images;
  // The one before, if this only adds a vision encoder to it. Its prompts are good for this too.
  std::weak_ptr<const Frontend> without_images;
  ConstraintCompiler constraints{text.tokenizer};
};

}  // namespace yoke
