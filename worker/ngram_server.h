// Looks up n-gram embeddings for tokens that only the device knows yet, so that a step can be
// queued before its token is drawn. The device posts the tokens as the step starts, a thread reads
// their rows meanwhile, and only the op that needs those waits.
#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <thread>

#include "common/base/blocking_queue.h"
#include "kernels/backend.h"
#include "proto/plan.pb.h"
#include "worker/link_end.h"
#include "worker/ngram_table.h"

namespace yoke {

class NgramServer {
 public:
  // For requests of up to `most_rows`, and prompts' chunks of up to `step_rows`. `state` lies on
  // the device. The back end must outlive it.
  static absl::StatusOr<std::unique_ptr<NgramServer>> Start(Backend& backend,
                                                            std::unique_ptr<NgramTable> table,
                                                            int most_rows, int step_rows,
                                                            LinkState* state);
  ~NgramServer();

  int most_rows() const { return most_rows_; }
  const LookupRequest& request() const { return request_; }

  // Announces the next request. The thread sleeps until `earlier`, if valid, is ready, since it
  // would spin on a core that the CPU's experts need.
  void Expect(int rows, std::shared_future<v1::ExpertTraffic> earlier);

  // Reads rows on the caller's thread, as NgramTable::LookUp does, and queues their copy to the
  // device. A failure shows in status().
  void Upload(std::span<const std::span<const int32_t>> sequences, float* device);

  // Any thread may call these. After a failure, the device's results are void.
  absl::Status status() const;
  void Close() const { link_.Close(); }

 private:
  struct Expected {
    int rows = 0;
    std::shared_future<v1::ExpertTraffic> earlier;
  };

  NgramServer(Backend& backend, std::unique_ptr<NgramTable> table, int most_rows, Buffer memory,
              const LookupRequest& request, float* upload);

  void Serve(int rows);
  void Note(const absl::Status& status);

  Backend& backend_;
  const std::unique_ptr<NgramTable> table_;
  const int most_rows_;
  const Buffer memory_;
  const LookupRequest request_;
  const LinkEnd link_;
  float* const upload_;
  const std::unique_ptr<Fence> uploaded_;

  // The thread's.
  uint32_t number_ = 0;
  std::vector<int32_t> tokens_;
  std::vector<std::span<const int32_t>> sequences_;

  mutable std::mutex mutex_;
  absl::Status status_;  // Guarded by mutex_.
  BlockingQueue<Expected> expected_;
  std::thread thread_;
};

}  // namespace yoke
