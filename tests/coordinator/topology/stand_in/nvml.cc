// Stands in for NVIDIA's management library. It shares no declaration with the code under test, so
// that a wrong layout there shows. STAND_IN_NVML_CASE changes how it behaves.
//
//   GPU  card      bus  links
//   0    RTX 3090  17   PIX to 1; four NVLinks to 2
//   1    RTX 4090  18   PHB to 2
//   2    RTX 3090  b3
//   3    T4        ca   SYS to all; only four lanes
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

namespace {

constexpr int kInvalidArgument = 2;
constexpr int kNotSupported = 3;
constexpr int kDriverNotLoaded = 9;
constexpr int kGpuIsLost = 15;
constexpr int kVersionMismatch = 18;

struct Card {
  const char* name;
  const char* uuid;
  int capability;
  uint64_t total_mib, free_mib;
  uint32_t bus;
};

constexpr Card kCards[] = {{"RTX 3090", "GPU-aa10-0", 86, 24576, 24000, 0x17},
                           {"RTX 4090", "GPU-aa20-1", 89, 24564, 9000, 0x18},
                           {"RTX 3090", "GPU-bb30-2", 86, 24576, 24000, 0xb3},
                           {"T4", "GPU-cc40-3", 75, 16384, 16000, 0xca}};

bool Is(std::string_view name) {
  const char* chosen = std::getenv("STAND_IN_NVML_CASE");
  return chosen != nullptr && name == chosen;
}

// nvmlPciInfo_t has 68 bytes, with the domain, bus and device from byte 16 on.
int WritePci(const Card* card, char* pci) {
  std::memset(pci, 0, 68);
  std::memcpy(pci + 20, &card->bus, sizeof(card->bus));
  return 0;
}

}  // namespace

extern "C" {

int nvmlInit_v2() {
  if (Is("unloaded")) return kDriverNotLoaded;
  return Is("mismatch") ? kVersionMismatch : 0;
}

int nvmlShutdown() { return 0; }

const char* nvmlErrorString(int code) {
  if (code == kVersionMismatch) return "Driver/library version mismatch";
  return code == kGpuIsLost ? "GPU is lost" : "Driver Not Loaded";
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = std::size(kCards);
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, const Card** card) {
  *card = &kCards[index];
  return Is("faulty") && index == 1 ? kGpuIsLost : 0;
}

int nvmlDeviceGetUUID(const Card* card, char* text, unsigned bytes) {
  // Claims on UUIDs show to the whole machine, so the case that makes them has its own.
  std::snprintf(text, bytes, "%s%s", card->uuid, Is("alike") ? card->uuid + 8 : "");
  return 0;
}

int nvmlDeviceGetName(const Card* card, char* text, unsigned bytes) {
  std::snprintf(text, bytes, "%s", card->name);
  return 0;
}

int nvmlDeviceGetCudaComputeCapability(const Card* card, int* major, int* minor) {
  const int capability = Is("alike")                          ? CAPABILITY_OF_BUILD
                         : Is("faulty") && card == &kCards[3] ? 61
                                                              : card->capability;
  *major = capability / 10;
  *minor = capability % 10;
  return 0;
}

int nvmlDeviceGetMemoryInfo(const Card* card, uint64_t* memory) {
  memory[0] = card->total_mib << 20;
  memory[1] = card->free_mib << 20;
  memory[2] = memory[0] - memory[1];
  return 0;
}

int nvmlDeviceGetPciInfo_v3(const Card* card, char* pci) {
  return Is("sandbox") ? kNotSupported : WritePci(card, pci);
}

int nvmlDeviceGetCurrPcieLinkWidth(const Card* card, unsigned* lanes) {
  *lanes = card == &kCards[3] ? 4 : 16;
  return 0;
}

int nvmlDeviceGetMaxPcieLinkGeneration(const Card* /*card*/, unsigned* generation) {
  *generation = 4;
  return 0;
}

int nvmlDeviceGetDisplayActive(const Card* card, int* active) {
  *active = card == &kCards[1] ? 1 : 0;
  return 0;
}

int nvmlDeviceGetP2PStatus(const Card* first, const Card* second, int /*what*/, int* status) {
  constexpr int kPeerNotSupported = 5;
  *status = first == kCards && second == &kCards[2] ? 0 : kPeerNotSupported;
  return 0;
}

int nvmlDeviceGetMigMode(const Card* card, unsigned* current, unsigned* pending) {
  *current = *pending = 1;
  return Is("faulty") && card == &kCards[2] ? 0 : kNotSupported;
}

int nvmlDeviceGetTopologyCommonAncestor(const Card* first, const Card* second, int* level) {
  constexpr int kLevelByLaterCard[] = {0, 10, 30, 50};
  *level = kLevelByLaterCard[std::max(first, second) - kCards];
  return Is("sandbox") ? kNotSupported : 0;
}

int nvmlDeviceGetNvLinkState(const Card* card, unsigned link, int* active) {
  *active = Is("switch") || link < 4 ? 1 : 0;
  if (link >= 6) return kInvalidArgument;
  return Is("switch") || card == &kCards[0] || card == &kCards[2] ? 0 : kNotSupported;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(const Card* card, unsigned /*link*/, char* pci) {
  return Is("switch") ? kNotSupported : WritePci(&kCards[card == kCards ? 2 : 0], pci);
}

int nvmlDeviceGetNvLinkRemoteDeviceType(const Card* /*card*/, unsigned /*link*/, int* type) {
  *type = Is("switch") ? 2 : 0;
  return 0;
}

}  // extern "C"
