// How instances of Yoke on one machine keep off each other's GPUs. A claim is a name in the
// kernel's abstract socket namespace, so it needs no folder, shows to every user in the same
// network namespace, and ends with its process. It is only advice: where it cannot be had, Yoke
// goes on.
#pragma once

#include <string>
#include <vector>

#include "common/file_descriptor.h"

namespace yoke {

using Claims = std::vector<FileDescriptor>;

// Skips a GPU that is claimed already.
Claims ClaimGpus(const std::vector<std::string>& uuids);

bool IsClaimed(const std::string& uuid);

// Instances that start together take turns, each holding this from reading the machine until it has
// claimed its GPUs. Waits for a few seconds at most.
FileDescriptor AwaitTurnToClaim();

}  // namespace yoke
