// What the kernel says under sys/ and proc/ of `root`. A file that is missing sets no limit.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace yoke {

// Free memory and reclaimable cache on one node.
std::optional<int64_t> NodeFreeBytes(const std::filesystem::path& root, int node);

// The same for this process: the least that the machine and each of its cgroups allow.
std::optional<int64_t> ProcessFreeBytes(const std::filesystem::path& root);

// The RAM that a process has touched, less what files and shared memory back.
std::optional<int64_t> AnonymousBytes(const std::filesystem::path& root, int pid);

// The cores' worth of time that this process's cgroups allow, rounded up.
std::optional<int> CpuQuota(const std::filesystem::path& root);

bool IsNumaBalancing(const std::filesystem::path& root);

// The policy of this process's first mapping, as in "bind:0". Empty for the default.
std::string MemoryPolicy(const std::filesystem::path& root);

// PCI addresses look like "0000:3b:00.0". The node is -1 if it is unknown.
std::vector<std::string> NvidiaCardAddresses(const std::filesystem::path& root);
int PciDeviceNode(const std::filesystem::path& root, const std::string& address);

}  // namespace yoke
