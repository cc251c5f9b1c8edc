#include "worker/offload/expert_uploader.h"

namespace yoke {

ExpertUploader::ExpertUploader(std::unique_ptr<UploadStream> stream, const HostExpertStore& store,
                               const Lanes& lanes)
    : stream_(std::move(stream)), store_(store), lanes_(lanes), thread_([this] { Run(); }) {}

ExpertUploader::~ExpertUploader() {
  Drain();
  is_stopping_ = true;
  sent_.Raise();
  thread_.join();
}

void ExpertUploader::Send(int lane, int id, const SlotUpdate& update) {
  lanes_.outbox[lane] = update;
  queue_[sent_.count() % kMostUploads] = {lane, id};
  sent_.Raise();
}

void ExpertUploader::Drain() {
  for (uint32_t count = 0; (count = started_.count()) != sent_.count();) {
    started_.WaitPast(count, {});
  }
  stream_->Wait();
}

void ExpertUploader::Run() {
  for (uint32_t count = 0;; ++count) {
    sent_.WaitPast(count, {});
    if (is_stopping_) return;
    Start(queue_[count % kMostUploads]);
    started_.Raise();
  }
}

void ExpertUploader::Start(const Upload& upload) {
  const auto [lane, id] = upload;
  const std::byte* from = store_.LockedOnHost(id);
  if (from == nullptr) {
    store_.CopyAlone(id, lanes_.bounce_buffers[lane]);
    from = lanes_.bounce_buffers[lane];
  }
  stream_->Send({from, lanes_.staging[lane]}, store_.LayerOf(id).slot_bytes, lanes_.outbox[lane],
                &lanes_.inbox[lane]);
}

}  // namespace yoke
