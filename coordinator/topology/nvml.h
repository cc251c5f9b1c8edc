// The few calls of NVIDIA's management library that discovery needs. They are declared here and
// found at run time, so that Yoke builds without the toolkit and starts without a driver.
#pragma once

#include <memory>
#include <string>

#include "common/base/status.h"

namespace yoke {

// An initialised library. Each call returns kSuccess or a code for ErrorString.
class Nvml {
 public:
  using Device = struct NvmlDevice*;

  struct Memory {
    unsigned long long total, free, used;
  };

  struct PciInfo {
    char legacy_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
  };

  static constexpr int kSuccess = 0;
  static constexpr unsigned kTextBytes = 96;  // Enough for a name or a UUID.
  static constexpr unsigned kMaxNvLinks = 36;
  static constexpr int kRemoteIsSwitch = 2;
  static constexpr int kMemoryClock = 2;
  static constexpr int kComputeProhibited = 2;
  static constexpr int kPeerReads = 0;
  static constexpr int kPeerStatusOk = 0;
  static constexpr int kPeerStatusUnknown = 6;

  // Fails with NotFound if there is no such library or no driver is loaded, and with
  // FailedPrecondition if the driver is there but does not work.
  static absl::StatusOr<std::unique_ptr<Nvml>> Open(const std::string& library);

  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml();

  const char* (*ErrorString)(int code) = nullptr;
  int (*GetCount)(unsigned* count) = nullptr;
  int (*GetHandleByIndex)(unsigned index, Device* device) = nullptr;
  int (*GetUuid)(Device, char* text, unsigned bytes) = nullptr;
  int (*GetName)(Device, char* text, unsigned bytes) = nullptr;
  int (*GetComputeCapability)(Device, int* major, int* minor) = nullptr;
  int (*GetMemoryInfo)(Device, Memory*) = nullptr;
  int (*GetPciInfo)(Device, PciInfo*) = nullptr;

  // A driver may lack any of these, which then answers that it is not supported.
  int (*GetComputeMode)(Device, int* mode) = nullptr;
  int (*GetDisplayActive)(Device, int* active) = nullptr;
  int (*GetMaxPcieGeneration)(Device, unsigned* generation) = nullptr;
  int (*GetPcieWidth)(Device, unsigned* lanes) = nullptr;
  int (*GetMaxPcieWidth)(Device, unsigned* lanes) = nullptr;
  int (*GetMaxClock)(Device, int clock, unsigned* megahertz) = nullptr;
  int (*GetMemoryBusWidth)(Device, unsigned* bits) = nullptr;
  int (*GetPeerStatus)(Device, Device, int capability, int* status) = nullptr;
  int (*GetMigMode)(Device, unsigned* current, unsigned* pending) = nullptr;
  // 0 for one board, then 10 for PIX, 20 for PXB, 30 for PHB, 40 for NODE and 50 for SYS.
  int (*GetCommonAncestor)(Device, Device, int* level) = nullptr;
  int (*GetNvLinkState)(Device, unsigned link, int* active) = nullptr;
  int (*GetNvLinkRemotePciInfo)(Device, unsigned link, PciInfo*) = nullptr;
  int (*GetNvLinkRemoteType)(Device, unsigned link, int* type) = nullptr;

 private:
  Nvml() = default;

  int (*shutdown_)() = nullptr;  // Set once initialised.
};

}  // namespace yoke
