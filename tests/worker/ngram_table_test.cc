// The rows themselves are checked through the reference models.
#include "worker/ngram_table.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <numeric>

#include "tests/common/models/test_model.h"
#include "tests/support/status_matchers.h"

namespace {
std::atomic<int> ranges_asked_for = 0;
bool is_in_page_cache = true;
}  // namespace

// These two take the place of the C library's.
extern "C" ssize_t preadv2(int fp, const iovec* iovec, int count, off_t offset, int flags) {
  if (is_in_page_cache || (flags & RWF_NOWAIT) == 0) return preadv(fp, iovec, count, offset);
  errno = EAGAIN;
  return -1;
}

extern "C" int posix_fadvise(int fd, off_t offset, off_t len, int advise) noexcept {
  if (advise == POSIX_FADV_WILLNEED) ++ranges_asked_for;
  return syscall(SYS_fadvise64, fd, offset, len, advise) == 0 ? 0 : errno;
}

namespace yoke::testing {
namespace {

class NgramTableTest : public ::testing::Test {
 protected:
  absl::StatusOr<std::vector<float>> LookUp(size_t first, size_t end) {
    std::vector<std::span<const int32_t>> sequences;
    for (size_t i = first; i < end; ++i) sequences.push_back(std::span(tokens_).first(i + 1));
    std::vector<float> rows(sequences.size() * table_->width());
    RETURN_IF_ERROR(table_->LookUp(sequences, rows.data()));
    return rows;
  }

  void SetUp() override {
    std::iota(tokens_.begin(), tokens_.end(), 0);
    ranges_asked_for = 0;
  }
  void TearDown() override { is_in_page_cache = true; }

  const ModelFolder folder_;
  const std::filesystem::path path_ = folder_.WriteGguf(ReadReference("qwen4exp"));
  const ModelSpec model_ = OpenModel(path_).value();
  std::unique_ptr<NgramTable> table_ = NgramTable::Open(model_, {-1, -1, -1}).value();
  std::vector<int32_t> tokens_ = std::vector<int32_t>(400);
};

TEST_F(NgramTableTest, ThreadsReadWhatOneDoesAndNoRowTwice) {
  ASSERT_OK_AND_ASSIGN(const std::vector<float> together, LookUp(0, 400));
  std::filesystem::resize_file(path_, 0);
  std::vector<float> alone;
  for (size_t i = 0; i < 400; ++i) {
    ASSERT_OK_AND_ASSIGN(const std::vector<float> row, LookUp(i, i + 1));
    alone.insert(alone.end(), row.begin(), row.end());
  }
  EXPECT_EQ(together, alone);
}

TEST_F(NgramTableTest, RowsFromTheDiskEqualThoseFromThePageCacheWhichAreNotAskedFor) {
  ASSERT_OK_AND_ASSIGN(const std::vector<float> cached, LookUp(0, 400));
  EXPECT_EQ(ranges_asked_for, 0);
  table_ = NgramTable::Open(model_, {-1, -1, -1}).value();
  is_in_page_cache = false;
  ASSERT_OK_AND_ASSIGN(const std::vector<float> read, LookUp(0, 400));
  EXPECT_EQ(read, cached);
}

TEST_F(NgramTableTest, APromptAsksForItsRowsAheadUnlessTheyAreCached) {
  is_in_page_cache = false;
  ASSERT_OK(LookUp(0, 400));
  EXPECT_GT(ranges_asked_for.exchange(0), 1000) << "of 1,600, some of which are the same";
  ASSERT_OK(LookUp(0, 400));
  EXPECT_EQ(ranges_asked_for, 0);
}

TEST_F(NgramTableTest, AFileThatCannotBeReadIsAnError) {
  std::filesystem::resize_file(path_, 0);
  EXPECT_THAT(LookUp(0, 1).status(), FailsWith("cannot read the model's n-gram table"));
}

}  // namespace
}  // namespace yoke::testing
