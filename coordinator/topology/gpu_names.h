// How users name GPUs, in --devices and in CUDA_VISIBLE_DEVICES.
#pragma once

#include <string>
#include <vector>

#include "proto/topology.pb.h"

namespace yoke {

// The entries of a list such as "0, GPU-8f6a".
std::vector<std::string> SplitGpuNames(const std::string& list);

// Whether `name` is the GPU's index in nvidia-smi, its UUID, or the start of its UUID.
bool NamesGpu(const std::string& name, const v1::Gpu& gpu);

}  // namespace yoke
