// What the hosts of a cluster must have in common: the version of Yoke, and the model.
#pragma once

#include <optional>
#include <string>

#include "common/model/model_spec.h"
#include "proto/cluster.pb.h"

namespace yoke {

// As in "0.1.0 (protocol 5f3a9c01)". The hash of the messages' definitions tells builds between two
// releases apart.
std::string ClusterVersion();

// Hashes all settings, and each tensor's type, shape and bytes. Of a file larger than 1 GiB it
// reads about that much, evenly from all tensors, since every start waits for it.
internal::ModelFingerprint FingerprintOf(const ModelSpec& model);

// The first difference, as in `the tensor "output.weight" differs`.
std::optional<std::string> FindDifference(const internal::ModelFingerprint& wanted,
                                          const internal::ModelFingerprint& found);

}  // namespace yoke
