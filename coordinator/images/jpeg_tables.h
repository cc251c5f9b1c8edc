// Which tables a JPEG file has defined so far. The decoder would take a missing one for zeros, and
// give a grey image.
#pragma once

#include <bitset>
#include <string_view>

namespace yoke {

// Each method takes the data of one segment.
class JpegTables {
 public:
  // False if one is damaged.
  bool AddHuffman(std::string_view data);
  void AddQuantisation(std::string_view data);
  // `data` must outlive this.
  void SetFrame(std::string_view data, bool is_progressive);

  // Whether a scan with this header has all that it needs.
  bool Serve(std::string_view scan) const;

 private:
  bool CanDequantise(char component) const;

  // By the byte that names a table.
  std::bitset<256> huffman_;
  std::bitset<256> quantisation_;
  std::string_view components_;  // For each: its name, its sampling, and its quantisation table.
  bool is_progressive_ = false;
};

}  // namespace yoke
