// The generations behind one request of a client's: each sample of each prompt.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "coordinator/service/service.h"

namespace yoke {

// Choices are numbered by prompt and then by sample, and start in that order. Only as many are open
// as it takes to keep the slots busy, so that the rest take neither memory nor places in the queue.
// For one thread. Destroying it cancels them.
class Choices {
 public:
  // Gives a prompt's request. It is asked again when that prompt's turn comes, so that the settings
  // that the prompts share are not held once for each.
  using RequestOf = std::function<v1::GenerateRequest(int prompt)>;
  using Receiver = absl::FunctionRef<void(int choice, v1::GenerateResponse news)>;

  // Prepares every prompt, so that a bad one fails here, and starts the first choices. All
  // prompts are for one model. `service` must outlive the result.
  static absl::StatusOr<Choices> Start(const Service& service, RequestOf request_of, int prompts,
                                       int samples, const std::function<bool()>& is_abandoned);

  // Waits briefly, and passes on each choice's news. Do not call it again after a failure.
  absl::Status Poll(Receiver receive);
  // Starts further choices in the place of those that have finished.
  absl::Status Refill();

  bool finished() const { return started_ == count() && open_.empty(); }
  const std::string& model_name() const { return model_name_; }
  int count() const { return static_cast<int>(prompts_.size()) * samples_; }
  int prompt_tokens() const { return prompt_tokens_; }  // Each prompt counts once.

 private:
  Choices(RequestOf request_of, int samples);
  bool HasRoomFor(const PreparedPrompt& prompt) const;

  RequestOf request_of_;
  int samples_;
  uint64_t group_;
  std::string model_name_;
  std::shared_ptr<ModelLeases::Lease> lease_;  // One for all, so no swap comes between them.
  std::vector<std::shared_ptr<const PreparedPrompt>> prompts_;  // Null once all have started.
  v1::GenerateRequest request_;                                 // Of the next choice to start.
  int started_ = 0;
  int prompt_tokens_ = 0;
  std::vector<std::pair<int, std::unique_ptr<Generation>>> open_;
};

}  // namespace yoke
