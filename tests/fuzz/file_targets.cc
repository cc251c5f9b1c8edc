#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "common/base/arithmetic.h"
#include "common/files/gguf.h"
#include "common/files/safetensors.h"
#include "coordinator/text/text_sources.h"
#include "coordinator/text/tokenizer.h"
#include "coordinator/topology/drawing.h"
#include "coordinator/topology/topology_file.h"
#include "tests/fuzz/targets.h"

namespace yoke::fuzz {
namespace {

using Bytes = std::span<const std::byte>;

void CheckInside(const Tensors& tensors, Bytes file) {
  for (const auto& [name, tensor] : tensors) {
    YOKE_CHECK(tensor.bytes.data() >= file.data());
    YOKE_CHECK(tensor.bytes.data() + tensor.bytes.size() <= file.data() + file.size());
    YOKE_CHECK(TensorBytes(name, tensor.type, tensor.shape).value() == std::ssize(tensor.bytes));
  }
}

bool TryGguf(Bytes file) {
  const absl::StatusOr<GgufContents> contents = ParseGguf(file);
  if (!contents.ok()) return false;
  CheckInside(contents->tensors, file);
  const absl::StatusOr<TextSource> text = ReadGgufText(contents->metadata);
  if (!text.ok()) return true;
  if (const auto tokenizer = Tokenizer::Create(text->vocabulary); tokenizer.ok()) {
    tokenizer->Encode("The 12 cafés<|im_end|>\n", {.add_bos = true}).status().IgnoreError();
  }
  return true;
}

}  // namespace

// A header alone is tried with room for its weights too, so that inputs can stay small.
void Gguf(std::string_view input) {
  if (TryGguf(std::as_bytes(std::span(input)))) return;
  static std::vector<std::byte> padded(2 * kMib);
  if (input.size() > padded.size()) return;
  std::ranges::copy(std::as_bytes(std::span(input)), padded.begin());
  TryGguf(padded);
  std::fill_n(padded.begin(), input.size(), std::byte{0});
}

void Safetensors(std::string_view input) {
  const Bytes file = std::as_bytes(std::span(input));
  if (const auto tensors = ParseSafetensors(file); tensors.ok()) CheckInside(*tensors, file);
  const auto index = ParseSafetensorsIndex(input);
  if (!index.ok()) return;
  for (const auto& [tensor, shard] : *index) YOKE_CHECK(shard.find('/') == std::string::npos);
}

void Topology(std::string_view input) {
  const absl::StatusOr<v1::MachineReport> report = ParseMachine(std::string(input));
  if (report.ok()) YOKE_CHECK(!DrawMachine(report->topology()).empty());
}

}  // namespace yoke::fuzz
