// The GPU as a test's back end.
#pragma once

#include <gtest/gtest.h>

#include "tests/worker/ranks.h"

#ifdef YOKE_CUDA
#include "kernels/cuda/cuda_backend.h"
#endif

namespace yoke::testing {

inline absl::StatusOr<std::unique_ptr<Backend>> OneCudaCard() {
#ifdef YOKE_CUDA
  return MakeCudaBackend("");
#else
  return absl::NotFoundError("this build has no CUDA back end");
#endif
}

}  // namespace yoke::testing

#define SKIP_WITHOUT_CARD()                                                                      \
  if (const absl::Status card = ::yoke::testing::OneCudaCard().status(); absl::IsNotFound(card)) \
  GTEST_SKIP() << card
