// Requests as the scheduler sees them: tokens in and tokens out.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/images/image.h"

namespace yoke {

using RequestId = int64_t;

// The steps apply in the order of the fields.
struct SamplingOptions {
  float repetition_penalty = 1;  // 0.01 to 100.
  float presence_penalty = 0;    // -2 to 2.
  float frequency_penalty = 0;   // -2 to 2.
  // What is added to a token's logit: -100 to 100, for up to kMaxLogitBiases tokens.
  std::map<int32_t, float> logit_bias;
  float temperature = 1;  // 0 or more; 0 is greedy.
  int top_k = 0;          // 0 or more; 0 keeps all.
  float top_p = 1;        // 0 to 1; 0 keeps only the best.
  float min_p = 0;        // 0 to 1.
  uint64_t seed = 0;      // The caller draws one if the client gave none.
};

// Limits the tokens of one reply. Once it is submitted, calls come one at a time but from any
// thread. A call may be slow, and may outlast its request and the engine, so it must own all that
// it reads.
class TokenConstraint {
 public:
  virtual ~TokenConstraint() = default;

  // For the next token: bit t % 32 of word t / 32 allows token t. Valid until the next call.
  virtual const std::vector<uint32_t>& Allowed() = 0;
  // Returns false if `token` was not allowed.
  virtual bool Advance(int32_t token) = 0;
  // A copy on which to try draft tokens. It may share state with this one, whose next call spoils
  // the copy, and the copy's copies.
  virtual std::shared_ptr<TokenConstraint> Fork() = 0;
};

struct PlacedImage {
  int position = 0;  // Of its first token.
  std::shared_ptr<const Image> image;
};

struct TokenRequest {
  std::vector<int32_t> prompt;
  std::optional<int> max_tokens;  // 0 or more. If not set, up to the end of the context.
  SamplingOptions sampling;
  // Drawing one of these ends the reply. Leave the model's end tokens out for `ignore_eos`.
  std::vector<int32_t> stop_tokens;
  int top_logprobs = 0;  // Alternatives to report with each token: 0 to kMaxTopLogprobs.
  bool score_prompt = false;
  std::shared_ptr<TokenConstraint> constraint;  // May be null.
  // To resume a request: the start of its reply, of which `constraint` has seen all but the last
  // token. These count towards `max_tokens`, and neither they nor the prompt's scores are reported.
  std::vector<int32_t> reply_so_far;
  // In their order, each in the place of as many placeholders in `prompt`.
  std::vector<PlacedImage> images;
  // Whether the prompt ends with a tool's result. The user's next message may rewrite all such
  // rounds, since templates then drop their reasoning.
  bool continues_turn = false;
  // A token that ends a message in the prompt, as the stop tokens do, but does not end a reply.
  std::optional<int32_t> message_end;
  // Only requests with the same salt share cached prefixes.
  std::string cache_salt;
  // The samples and prompts of one client request have the same group, and slots are shared fairly
  // between groups. A request with 0 is a group of its own.
  uint64_t group = 0;
};

// Log-probabilities are the model's, before penalties, biases and temperature, and always finite.
struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
};

struct ScoredToken {
  int32_t token = 0;
  float logprob = 0;
  std::vector<TokenLogprob> top;  // Best first.
};

enum class Ending : uint8_t {
  kStopToken,  // The last token delivered is the stop token.
  kLength,     // At max_tokens, or prompt and reply together fill the context.
  kCancelled,
  kFailed,
};

// What a request has gained since its last update.
struct TokenUpdate {
  // With `score_prompt`, the prompt's tokens from the second on, all before the first drawn token.
  std::vector<ScoredToken> prompt_scores;
  std::vector<ScoredToken> tokens;
  std::optional<Ending> ending;  // Set in the last update, and in no other.
  absl::Status failure;          // Why, for Ending::kFailed.
  int cached_tokens = 0;         // Of the prompt, reused from earlier requests.
};

// Receives a request's updates in order, and is destroyed after the last. It runs on the thread
// that feeds the ranks, so it must not block: put the update in a queue and return.
using TokenSink = std::function<void(TokenUpdate)>;

}  // namespace yoke
