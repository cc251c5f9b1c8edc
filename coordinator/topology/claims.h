// How instances of Yoke on one machine keep off each other's GPUs and RAM. A claim is a name in the
// kernel's abstract socket namespace, so it needs no folder, shows to every user in the same
// network namespace, and ends with its process. It is only advice: where it cannot be had, Yoke
// goes on.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "common/base/file_descriptor.h"

namespace yoke {

using Claims = std::vector<FileDescriptor>;

// Skips a GPU that is claimed already.
Claims ClaimGpus(const std::vector<std::string>& uuids);

bool IsClaimed(const std::string& uuid);

// Says that `bytes` of the free RAM on `node`, or on any if that is -1, are about to be used.
FileDescriptor ClaimRam(int node, int64_t bytes);

// The sums of those claims by node, from proc/ of `root`.
std::map<int, int64_t> ClaimedRam(const std::filesystem::path& root);

// Instances that start together take turns, each holding this from reading the machine until it has
// made its claims. Waits for a few seconds at most.
FileDescriptor AwaitTurnToClaim();

}  // namespace yoke
