#include "coordinator/cluster/network.h"

#include <ifaddrs.h>
#include <netdb.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <memory>
#include <system_error>

#include "absl/strings/str_cat.h"
#include "common/base/file_descriptor.h"
#include "coordinator/text/utf8.h"

namespace yoke {
namespace {

using AddressList = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

absl::StatusOr<AddressList> LookUp(const std::string& host) {
  const addrinfo hints = {.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), /*any port=*/"9", &hints, &found); error != 0) {
    return absl::UnavailableError(absl::StrCat("cannot look up ", host, ": ", gai_strerror(error)));
  }
  return AddressList(found, freeaddrinfo);
}

// Empty for what is no IP address.
std::string InNumbers(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text{};
  if (address == nullptr) return "";
  const socklen_t size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace

std::string OwnHostname() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), HOST_NAME_MAX);
  return ToValidUtf8(name.data());
}

absl::StatusOr<std::string> ResolveHost(const std::string& host) {
  ASSIGN_OR_RETURN(const AddressList found, LookUp(host));
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return InNumbers(entry->ai_addr);
  }
  return InNumbers(found->ai_addr);
}

// Connecting a UDP socket makes the kernel choose the source address, as it would for TCP.
absl::StatusOr<NetworkInterface> InterfaceTowards(const std::string& address) {
  ASSIGN_OR_RETURN(const AddressList peer, LookUp(address));
  const FileDescriptor probe(socket(peer->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  sockaddr_storage storage{};
  auto* source = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  ifaddrs* first = nullptr;
  if (probe.get() < 0 || connect(probe.get(), peer->ai_addr, peer->ai_addrlen) != 0 ||
      getsockname(probe.get(), source, &size) != 0 || getifaddrs(&first) != 0) {
    return absl::UnavailableError(absl::StrCat("cannot find the way to ", address, ": ",
                                               std::generic_category().message(errno)));
  }
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> interfaces(first, freeifaddrs);
  const std::string own = InNumbers(source);
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (InNumbers(entry->ifa_addr) == own) return NetworkInterface{entry->ifa_name, own};
  }
  return absl::UnavailableError("no network interface has the address " + own);
}

}  // namespace yoke
