#include "coordinator/api/joined_reply.h"

#include <utility>

#include "common/base/status.h"

namespace yoke {
namespace {

void MoveSerialized(google::protobuf::RepeatedPtrField<v1::Logprobs>& positions,
                    std::vector<std::string>& serialized) {
  for (const v1::Logprobs& position : positions) serialized.push_back(position.SerializeAsString());
  positions.Clear();
}

}  // namespace

v1::Logprobs JoinedReply::Parse(const std::string& serialized) {
  v1::Logprobs position;
  YOKE_CHECK(position.ParseFromString(serialized));
  return position;
}

void JoinedReply::Add(v1::GenerateResponse news) {
  bytes_ += static_cast<int64_t>(news.ByteSizeLong());
  MoveSerialized(*news.mutable_logprobs(), logprobs_);
  if (news.has_prompt()) {
    MoveSerialized(*news.mutable_prompt()->mutable_logprobs(), prompt_logprobs_);
  }
  // Merging appends to lists, but would replace these.
  *response_.mutable_text() += std::exchange(*news.mutable_text(), {});
  *response_.mutable_reasoning() += std::exchange(*news.mutable_reasoning(), {});
  response_.MergeFrom(news);
}

}  // namespace yoke
