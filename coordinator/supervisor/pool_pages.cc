#include "coordinator/supervisor/pool_pages.h"

#include <sstream>
#include <string>

#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"

namespace yoke {

// A line is a mapping's address and then words, among which "N1=300" counts a node's pages.
std::vector<std::map<int, int64_t>> CountPoolPages(std::istream& numa_maps,
                                                   const std::vector<PoolRange>& pools) {
  std::vector<std::map<int, int64_t>> pages(pools.size());
  for (std::string line; std::getline(numa_maps, line);) {
    std::istringstream words(line);
    uint64_t address = 0;
    words >> std::hex >> address;
    for (size_t i = 0; i < pools.size(); ++i) {
      if (address - pools[i].address >= static_cast<uint64_t>(pools[i].bytes)) continue;
      for (std::string word; words >> word;) {
        const std::pair<std::string, std::string> sides = absl::StrSplit(word.substr(1), '=');
        int node = 0;
        int64_t count = 0;
        if (word[0] == 'N' && absl::SimpleAtoi(sides.first, &node) &&
            absl::SimpleAtoi(sides.second, &count)) {
          pages[i][node] += count;
        }
      }
    }
  }
  return pages;
}

}  // namespace yoke
