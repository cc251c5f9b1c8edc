// What the disk tier of the prefix cache tells of its work.
#pragma once

#include <cstdint>

namespace yoke {

struct DiskUse {
  int64_t budget_bytes = 0;
  int64_t stored_bytes = 0;
  int64_t pending_nodes = 0;  // That are yet to be written, or to be found there already.
  // Totals since the start.
  int64_t restored_tokens = 0;
  int64_t read_bytes = 0;
  int64_t written_bytes = 0;
  int64_t failed_reads = 0;
  int64_t failed_writes = 0;
};

}  // namespace yoke
