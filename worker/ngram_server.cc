#include "worker/ngram_server.h"

#include "common/program/packer.h"
#include "worker/runner/runner.h"

namespace yoke {

static_assert(sizeof(LinkState) <= kAlignmentBytes);  // As ActivationsLayout has it.

absl::StatusOr<std::unique_ptr<NgramServer>> NgramServer::Start(Backend& backend,
                                                                std::unique_ptr<NgramTable> table,
                                                                int most_rows, int step_rows,
                                                                LinkState* state) {
  Packer layout;
  const int64_t signals = layout.Take(sizeof(HostSignals));
  const int64_t tokens = layout.Take(kWordBytes * most_rows * table->length());
  const int64_t result = layout.Take(kWordBytes * most_rows * table->width());
  const int64_t upload = layout.Take(kWordBytes * step_rows * table->width());
  ASSIGN_OR_RETURN(Buffer memory, backend.AllocateHost(layout.bytes()));
  std::fill_n(memory.get(), layout.bytes(), std::byte{0});
  const LookupRequest request = {
      {At<HostSignals>(memory, signals), state, {At<float>(memory, result), table->width()}},
      At<int32_t>(memory, tokens),
      table->length()};
  auto* rows = At<float>(memory, upload);
  return std::unique_ptr<NgramServer>(
      new NgramServer(backend, std::move(table), most_rows, std::move(memory), request, rows));
}

NgramServer::NgramServer(Backend& backend, std::unique_ptr<NgramTable> table, int most_rows,
                         Buffer memory, const LookupRequest& request, float* upload)
    : backend_(backend),
      table_(std::move(table)),
      most_rows_(most_rows),
      memory_(std::move(memory)),
      request_(request),
      link_(*request.link.signals),
      upload_(upload),
      uploaded_(backend.MakeFence()),
      tokens_(size_t{1} * most_rows * request.length),
      thread_([this] {
        while (const std::optional<Expected> next = expected_.Pop()) {
          if (next->earlier.valid()) next->earlier.wait();
          Serve(next->rows);
        }
      }) {}

NgramServer::~NgramServer() {
  Close();
  expected_.Close();
  thread_.join();
  backend_.Finish().IgnoreError();  // The device must be done with this memory.
}

void NgramServer::Expect(int rows, std::shared_future<v1::ExpertTraffic> earlier) {
  expected_.Push({rows, std::move(earlier)});
}

void NgramServer::Serve(int rows) {
  sequences_.clear();
  for (int row = 0, index = 0; row < rows; ++row) {
    int first = index;
    for (const int end = index + request_.length; index < end; ++index) {
      const std::optional<int32_t> word = link_.Take(request_.tokens[index]);
      if (!word) return;
      tokens_[index] = *word - LookupRequest::kTokenOffset;
      if (tokens_[index] < 0) first = index + 1;
    }
    sequences_.emplace_back(&tokens_[first], index - first);
  }
  Note(table_->LookUp(sequences_, request_.link.result.data));
  link_.Finish(++number_);
}

void NgramServer::Upload(std::span<const std::span<const int32_t>> sequences, float* device) {
  Note(uploaded_->Wait());
  Note(table_->LookUp(sequences, upload_));
  backend_.CopyIn(upload_, device, kWordBytes * std::ssize(sequences) * table_->width());
  uploaded_->Record();
}

void NgramServer::Note(const absl::Status& status) {
  const std::lock_guard lock(mutex_);
  status_.Update(status);
}

absl::Status NgramServer::status() const {
  if (link_.has_device_given_up()) {
    return absl::DeadlineExceededError("the device stopped waiting for the n-gram table's rows");
  }
  const std::lock_guard lock(mutex_);
  return status_;
}

}  // namespace yoke
