// A page-locked staging buffer, through which one step's inputs reach the device and its tokens
// come back without blocking.
#pragma once

#include <cstring>
#include <span>

#include "common/model/rank_layout.h"
#include "kernels/backend.h"

namespace yoke {

class Staging {
 public:
  // `memory` is `layout.bytes` from Backend::AllocateHost, which no queued copy still uses.
  Staging(Backend& backend, std::byte* memory, const StagingLayout& layout)
      : backend_(backend), memory_(memory), upload_bytes_(layout.upload_bytes) {}

  // `values` may change once this returns. If they do not fit, it may wait for the stream.
  template <typename T>
  void Upload(std::span<const T> values, T* device) {
    const auto bytes = static_cast<int64_t>(values.size_bytes());
    if (bytes == 0) return;
    const void* source = values.data();
    if (bytes <= upload_bytes_ - used_bytes_) {
      source = std::memcpy(memory_ + used_bytes_, source, bytes);
      used_bytes_ += bytes;
    }
    backend_.CopyIn(source, device, bytes);
  }

  // Returns where the tokens will be once a later fence has passed.
  const SampledToken* Download(const SampledToken* device, int64_t count) {
    auto* host = reinterpret_cast<SampledToken*>(memory_ + upload_bytes_);
    if (count > 0) backend_.CopyOut(device, host, count * kSampledTokenBytes);
    return host;
  }

 private:
  Backend& backend_;
  std::byte* memory_;
  int64_t upload_bytes_;
  int64_t used_bytes_ = 0;
};

static_assert(sizeof(Choice) == kChoiceBytes && sizeof(RowPlace) == kRowPlaceBytes &&
              sizeof(Sampling) == kSamplingBytes && sizeof(SampledToken) == kSampledTokenBytes);

}  // namespace yoke
