// What images change in the cache and in steps.
#include "tests/coordinator/scheduler/rig.h"

namespace yoke::testing {
namespace {

using ::testing::ElementsAre;

// 10 tokens of text, an image of 200, and then `question`.
TokenRequest Asking(int32_t key, const std::vector<int32_t>& question) {
  TokenRequest request = Request(210, 2);
  request.prompt.insert(request.prompt.end(), question.begin(), question.end());
  request.images = {{10, std::make_shared<Image>(Image{{10, 20}, key, "pixels"})}};
  return request;
}

int Reused(Rig& rig, const TokenRequest& request) {
  const RequestId id = rig.Add(request);
  rig.Drain();
  return rig.replies[id].cached_tokens;
}

TEST(ImagesTest, PromptsPartWhereTheirImagesDiffer) {
  Rig rig;
  EXPECT_EQ(Reused(rig, Asking(-1, {1, 2, 3})), 0);
  EXPECT_EQ(Reused(rig, Asking(-2, {1, 2, 3})), 10);
  EXPECT_EQ(Reused(rig, Asking(-1, {1, 5, 5})), 211);
  TokenRequest text = Asking(-1, {1, 2, 3});
  text.images.clear();
  EXPECT_EQ(Reused(rig, text), 10) << "placeholders alone are no image";
}

TEST(ImagesTest, AModelWithStateResumesAfterAnImage) {
  SchedulerLimits limits = kLimits;
  limits.has_state = true;
  limits.checkpoints = 8;
  Rig rig(limits);
  EXPECT_EQ(Reused(rig, Asking(-1, {1, 2, 3})), 0);
  EXPECT_EQ(Reused(rig, Asking(-1, {4, 5, 6})), 210);
  EXPECT_EQ(Reused(rig, Asking(-2, {4, 5, 6})), 0);
}

TEST(ImagesTest, OnlyChunksWithinAnImageCarryItsPixels) {
  Sequence sequence(Asking(-1, {1, 2, 3}), [](const TokenUpdate&) {}, kLimits, {});
  const internal::Admission admission = sequence.Admit(0, 0);
  EXPECT_EQ(admission.tokens(10), 10);
  ASSERT_EQ(admission.images_size(), 1);
  EXPECT_EQ(admission.images(0).pixels(), "");
  std::vector<std::string> pixels;
  for (const int rows : {10, 1, 198, 1, 3}) {
    const internal::Chunk chunk = sequence.NextChunk(0, rows);
    pixels.push_back(chunk.images().empty() ? "" : chunk.images(0).pixels());
  }
  EXPECT_THAT(pixels, ElementsAre("", "pixels", "pixels", "pixels", ""));
}

}  // namespace
}  // namespace yoke::testing
