#include "coordinator/images/jpeg_tables.h"

#include <algorithm>
#include <cstdint>

namespace yoke {
namespace {

constexpr int kAcTable = 0x10;  // In a Huffman table's name.

size_t ByteAt(std::string_view data, size_t at) {
  return at < data.size() ? static_cast<uint8_t>(data[at]) : 0;
}

}  // namespace

// Before version 2.28, stb writes past a table that has too many codes.
bool JpegTables::AddHuffman(std::string_view data) {
  constexpr size_t kHeadBytes = 17;  // A name, and the number of codes of each length.
  constexpr size_t kMaxCodes = 256;
  while (data.size() >= kHeadBytes) {
    size_t codes = 0;
    for (size_t at = 1; at < kHeadBytes; ++at) codes += ByteAt(data, at);
    if (codes > kMaxCodes || kHeadBytes + codes > data.size()) return false;
    huffman_.set(ByteAt(data, 0));
    data.remove_prefix(kHeadBytes + codes);
  }
  return data.empty();
}

// A table is a byte with its precision and its name, and 64 values of one or two bytes.
void JpegTables::AddQuantisation(std::string_view data) {
  for (size_t at = 0; at < data.size(); at += ByteAt(data, at) >> 4 == 0 ? 65 : 129) {
    quantisation_.set(ByteAt(data, at) & 0xF);
  }
}

void JpegTables::SetFrame(std::string_view data, bool is_progressive) {
  constexpr size_t kHeadBytes = 6;
  constexpr size_t kMostComponents = 4;
  components_ = data.substr(std::min(kHeadBytes, data.size()), 3 * kMostComponents);
  is_progressive_ = is_progressive;
}

bool JpegTables::CanDequantise(char component) const {
  for (size_t at = 0; at < components_.size(); at += 3) {
    if (components_[at] == component) return quantisation_[ByteAt(components_, at + 2)];
  }
  return false;
}

// After a count come the components, each with its DC and AC tables, and then the first and last
// coefficients and the bits of them that earlier scans gave.
bool JpegTables::Serve(std::string_view scan) const {
  const size_t end = 1 + 2 * ByteAt(scan, 0);
  const bool has_dc = ByteAt(scan, end) == 0;
  const bool refines = ByteAt(scan, end + 2) >> 4 != 0;
  const bool needs_dc = !is_progressive_ || (has_dc && !refines);
  const bool needs_ac = !is_progressive_ || !has_dc;
  for (size_t at = 1; at < std::min(end, scan.size()); at += 2) {
    const size_t names = ByteAt(scan, at + 1);
    if (!CanDequantise(scan[at]) || (needs_dc && !huffman_[names >> 4]) ||
        (needs_ac && !huffman_[kAcTable | (names & 0xF)])) {
      return false;
    }
  }
  return true;
}

}  // namespace yoke
