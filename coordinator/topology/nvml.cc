#include "coordinator/topology/nvml.h"

#include <dlfcn.h>

#include "absl/strings/str_cat.h"

namespace yoke {
namespace {

constexpr int kNotSupported = 3;
constexpr int kDriverNotLoaded = 9;

}  // namespace

absl::StatusOr<std::unique_ptr<Nvml>> Nvml::Open(const std::string& library) {
  // Never closed: the library may leave threads behind.
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return absl::NotFoundError(absl::StrCat("the NVIDIA driver is missing (", dlerror(), ")"));
  }

  const char* missing = nullptr;
  const auto find = [&]<typename Function>(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(handle, name));
    if (function == nullptr) missing = name;
  };
  std::unique_ptr<Nvml> nvml(new Nvml);
  int (*init)() = nullptr;
  int (*shutdown)() = nullptr;
  find(init, "nvmlInit_v2");
  find(shutdown, "nvmlShutdown");
  find(nvml->ErrorString, "nvmlErrorString");
  find(nvml->GetCount, "nvmlDeviceGetCount_v2");
  find(nvml->GetHandleByIndex, "nvmlDeviceGetHandleByIndex_v2");
  find(nvml->GetUuid, "nvmlDeviceGetUUID");
  find(nvml->GetName, "nvmlDeviceGetName");
  find(nvml->GetComputeCapability, "nvmlDeviceGetCudaComputeCapability");
  find(nvml->GetMemoryInfo, "nvmlDeviceGetMemoryInfo");
  find(nvml->GetPciInfo, "nvmlDeviceGetPciInfo_v3");
  if (missing != nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("the NVIDIA driver is too old: ", library, " lacks ", missing));
  }

  const auto find_optional = [&]<typename... Args>(int (*&function)(Args...), const char* name) {
    find(function, name);
    if (function == nullptr) function = [](Args...) { return kNotSupported; };
  };
  find_optional(nvml->GetComputeMode, "nvmlDeviceGetComputeMode");
  find_optional(nvml->GetDisplayActive, "nvmlDeviceGetDisplayActive");
  find_optional(nvml->GetMaxPcieGeneration, "nvmlDeviceGetMaxPcieLinkGeneration");
  find_optional(nvml->GetPcieWidth, "nvmlDeviceGetCurrPcieLinkWidth");
  find_optional(nvml->GetMaxPcieWidth, "nvmlDeviceGetMaxPcieLinkWidth");
  find_optional(nvml->GetMaxClock, "nvmlDeviceGetMaxClockInfo");
  find_optional(nvml->GetMemoryBusWidth, "nvmlDeviceGetMemoryBusWidth");
  find_optional(nvml->GetPeerStatus, "nvmlDeviceGetP2PStatus");
  find_optional(nvml->GetMigMode, "nvmlDeviceGetMigMode");
  find_optional(nvml->GetCommonAncestor, "nvmlDeviceGetTopologyCommonAncestor");
  find_optional(nvml->GetNvLinkState, "nvmlDeviceGetNvLinkState");
  find_optional(nvml->GetNvLinkRemotePciInfo, "nvmlDeviceGetNvLinkRemotePciInfo_v2");
  find_optional(nvml->GetNvLinkRemoteType, "nvmlDeviceGetNvLinkRemoteDeviceType");

  if (const int code = init(); code != kSuccess) {
    return absl::Status(
        code == kDriverNotLoaded ? absl::StatusCode::kNotFound
                                 : absl::StatusCode::kFailedPrecondition,
        absl::StrCat("the NVIDIA driver does not work (", nvml->ErrorString(code), ")"));
  }
  nvml->shutdown_ = shutdown;
  return nvml;
}

Nvml::~Nvml() {
  if (shutdown_ != nullptr) shutdown_();
}

}  // namespace yoke
