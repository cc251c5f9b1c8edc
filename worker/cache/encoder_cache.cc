#include "worker/cache/encoder_cache.h"

#include <algorithm>
#include <string>
#include <utility>

#include "kernels/rowwise/row_op.h"
#include "proto/step.pb.h"

namespace yoke {

absl::StatusOr<std::unique_ptr<EncoderCache>> EncoderCache::Load(Backend& backend,
                                                                 WeightMemory weights,
                                                                 const VisionSpec& vision,
                                                                 const VisionLayout& layout) {
  ASSIGN_OR_RETURN(Buffer memory, backend.Allocate(layout.bytes));
  std::unique_ptr<EncoderCache> images(
      new EncoderCache(backend, weights, vision, layout, std::move(memory)));
  for (const MappedFile& file : vision.files->mappings) file.ReleasePages();
  if (backend.stream() != nullptr) images->WarmUp(vision.shape, layout.most_tokens);
  return images;
}

EncoderCache::EncoderCache(Backend& backend, WeightMemory weights, const VisionSpec& vision,
                           const VisionLayout& layout, Buffer memory)
    : backend_(backend),
      memory_(std::move(memory)),
      encoder_{backend, weights, vision.shape, layout, memory_} {
  for (int i = 0; i < kKeptImages; ++i) {
    kept_[i].rows = {At<float>(memory_, layout.kept[i]), vision.shape.output_width};
  }
}

// A device loads its kernels now. These sizes reach those for few, some and many rows.
void EncoderCache::WarmUp(const VisionShape& shape, int most_tokens) const {
  for (const int size : {1, 8, 128}) {
    const int tokens = std::min(size, most_tokens);
    const std::string pixels(int64_t{tokens} * shape.token_bytes(), 0);
    encoder_.Encode({1, tokens}, pixels, kept_[0].rows);
  }
  backend_.Apply({1}, rowwise::RepeatRows{kept_[0].rows, kept_[1].rows});
}

EncoderCache::Kept& EncoderCache::Encoded(const internal::Image& image) {
  if (const auto found = std::ranges::find(kept_, image.key(), &Kept::key); found != kept_.end()) {
    return *found;
  }
  Kept& victim = *std::ranges::min_element(
      kept_, {}, [](const Kept& kept) { return std::pair(kept.is_under_way, kept.used_at); });
  encoder_.Encode({image.height(), image.width()}, image.pixels(), victim.rows);
  victim.key = image.key();
  return victim;
}

void EncoderCache::Insert(const internal::Chunk& chunk, Rows embedded) {
  for (const internal::Image& image : chunk.images()) {
    const int image_end = image.position() + image.height() * image.width();
    const int first = std::max(image.position(), chunk.position());
    const int end = std::min(image_end, chunk.position() + chunk.rows());
    Kept& kept = Encoded(image);
    kept.is_under_way = end < image_end;
    kept.used_at = ++clock_;
    backend_.Apply({end - first}, rowwise::RepeatRows{
                                      {RowOf(kept.rows, first - image.position()), kept.rows.width},
                                      {RowOf(embedded, first - chunk.position()), embedded.width}});
  }
}

}  // namespace yoke
