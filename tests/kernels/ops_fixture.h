// The fixture of the op suite, which runs on every back end and every instruction set.
#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "tests/kernels/reference/reference_ops.h"

// Reports a mismatch in one line, and lets the test go on to its next case.
#define EXPECT_TABLE(actual, stride, expected, description)                          \
  do {                                                                               \
    const std::string wrong = ::yoke::testing::Mismatches(actual, stride, expected); \
    if (!wrong.empty()) ADD_FAILURE() << (description) << ": " << wrong;             \
  } while (false)

namespace yoke::testing {

// Either side of the sizes at which back ends change kernels.
inline constexpr int kBatchSizes[] = {1, 2, 3, 4, 5, 16, 17, 70, 300};

inline constexpr float kEpsilon = 1e-3F;  // Large enough to matter.

inline constexpr OpLimits kTestLimits = {.rows = 320,
                                         .sampled_rows = 64,
                                         .hidden = 2048,
                                         .heads = 32,
                                         .head_dim = 128,
                                         .dense_width = 6144,
                                         .experts = kMaxExperts,
                                         .experts_per_row = kMaxExpertsPerRow,
                                         .expert_width = 768,
                                         .vocabulary = 151936};

// A back end, and the memory that a test has put on it.
class Device {
 public:
  Device(std::unique_ptr<Backend> backend, const OpLimits& limits);

  Backend* operator->() const { return backend_.get(); }
  Backend& operator*() const { return *backend_; }

  // Zeroed, and followed by a guard that Release checks.
  std::byte* Allocate(int64_t bytes);

  template <class T>
  T* Upload(const std::vector<T>& values) {
    auto* data = reinterpret_cast<T*>(Allocate(BytesOf(values)));
    Write(values, data);
    return data;
  }

  template <class T>
  void Write(const std::vector<T>& values, T* data) {
    backend_->CopyIn(std::as_bytes(std::span(values)).data(), static_cast<void*>(data),
                     BytesOf(values));
  }

  template <class T>
  std::vector<T> Download(const T* data, int64_t count) {
    std::vector<T> values(count);
    backend_->CopyOut(static_cast<const void*>(data), static_cast<void*>(values.data()),
                      BytesOf(values));
    Finish();
    return values;
  }

  std::vector<float> Download(Rows rows, int count) {
    return Download(rows.data, int64_t{count} * rows.width);
  }

  Rows FilledRows(int rows, int width, float value);
  Matrix Load(const Weights& weights);
  Experts Load(std::span<const Expert> experts);

  // The first `decode_rows` of `places` are decode rows, and the rest form prefill chunks, which
  // stay valid until the next call.
  Batch MakeBatch(const std::vector<RowPlace>& places, int decode_rows);

  // Frees all the memory, and fails the test if anything wrote past the end of some.
  void Release();

 private:
  struct Allocation {
    Buffer buffer;
    int64_t bytes;
  };

  template <class T>
  static int64_t BytesOf(const std::vector<T>& values) {
    return static_cast<int64_t>(values.size() * sizeof(T));
  }

  void Finish();

  std::unique_ptr<Backend> backend_;
  std::vector<Allocation> allocations_;
  std::vector<PrefillChunk> prefills_;
};

inline const std::string kBackends[] = {"Portable", "Avx2", "Avx512", "Cuda"};

inline std::string NameOfBackend(const ::testing::TestParamInfo<std::string>& info) {
  return info.param;
}

// The parameter is one of kBackends.
class OpsTest : public ::testing::TestWithParam<std::string> {
 protected:
  void SetUp() override { Open(kTestLimits, 3); }
  void TearDown() override;

  // Replaces the device. Skips the test if the machine lacks it.
  void Open(const OpLimits& limits, int cpu_threads);

  Device& device() { return *device_; }
  Random& random() { return random_; }

  // What the back end rounds the operands of a GEMM to.
  static double rounding() { return GetParam() == "Cuda" ? kFloat16Rounding : kFloat32Rounding; }

  // The batch sizes to try with every format. The CPU has no other kernels for larger ones.
  static std::span<const int> batches() {
    return {kBatchSizes, GetParam() == "Cuda" ? std::size(kBatchSizes) : is_slow() ? 5 : 8};
  }

  // The portable kernels are too slow for the largest cases.
  static bool is_slow() { return GetParam() == "Portable"; }

 private:
  std::unique_ptr<Device> device_;
  Random random_{2024};
};

// For what only the CPU back end promises.
class CpuOpsTest : public OpsTest {};

}  // namespace yoke::testing
