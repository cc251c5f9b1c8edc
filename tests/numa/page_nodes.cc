// page_nodes PID: for each anonymous mapping of the process, prints its bytes and then how many of
// its pages move_pages finds on NUMA nodes 0 and 1.
#include <numaif.h>

#include <algorithm>
#include <cstdio>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  constexpr size_t kPageBytes = 4096;
  if (argc != 2) return 2;
  const std::string pid = argv[1];
  std::ifstream maps("/proc/" + pid + "/maps");
  for (std::string line; std::getline(maps, line);) {
    if (line.find("rw-p 00000000 00:00 0") == std::string::npos) continue;
    void* begin = nullptr;
    void* end = nullptr;
    std::istringstream(line) >> begin;
    std::istringstream(line.substr(line.find('-') + 1)) >> end;
    std::vector<void*> pages;
    for (auto* page = static_cast<char*>(begin); page < end; page += kPageBytes) {
      pages.push_back(page);
    }
    std::vector<int> nodes(pages.size());
    if (move_pages(std::stoi(pid), pages.size(), pages.data(), nullptr, nodes.data(), 0) != 0) {
      std::perror("move_pages");
      return 1;
    }
    std::printf("%zu %td %td\n", pages.size() * kPageBytes, std::ranges::count(nodes, 0),
                std::ranges::count(nodes, 1));
  }
}
