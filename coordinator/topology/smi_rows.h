// Finds the rows of an `nvidia-smi topo -m` matrix in pasted text. It goes by words and never by
// columns, since pasting changes tabs, indents and line breaks.
#pragma once

#include <string>
#include <vector>

#include "proto/topology.pb.h"

namespace yoke {

struct SmiRow {
  int line = 0;  // Counted from 1.
  int gpu = 0;
  std::vector<std::string> cells;   // To each GPU, and then to other devices.
  std::vector<std::string> values;  // CPU affinity, NUMA affinity and so on, less any blank ones.
  std::string rest;                 // The word after the cells, if it is on the same line.
};

struct SmiTable {
  std::vector<int> header_gpus;  // Empty if the header was not pasted.
  int value_columns = 0;         // That the header names.
  std::vector<SmiRow> rows;
};

// The first matrix that is not of `topo -p2p`. It has no rows if there is none.
SmiTable FindSmiTable(const std::string& text);

// What a cell says, without the GPUs. "X" and any other word say nothing.
v1::GpuLink ReadSmiCell(const std::string& cell);

}  // namespace yoke
