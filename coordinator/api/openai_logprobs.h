// Writes a choice's `logprobs` in OpenAI's two forms.
#pragma once

#include <cstdint>
#include <string>

#include "coordinator/api/answer.h"
#include "coordinator/api/openai_request.h"
#include "proto/inference.pb.h"

namespace yoke {

// It writes a position at a time, since a JSON tree takes ten times the memory of its text.
class LogprobsWriter {
 public:
  // `characters` counts those before the next token, across a stream's chunks, for `text_offset`.
  // It and the function behind `write` must outlive this.
  LogprobsWriter(OpenAiRoute route, int64_t& characters, TextSink write);

  // An echoed prompt's positions come first. `text` is all of the prompt.
  void AddOfPrompt(const v1::Logprobs& position, const std::string& text);
  void Add(const v1::Logprobs& position);
  void Finish();

 private:
  void AddColumns(const v1::Logprobs& position, int64_t offset, bool is_predicted);
  const char* NextSeparator() { return positions_++ == 0 ? "" : ","; }

  const OpenAiRoute route_;
  int64_t& characters_;
  const TextSink write_;
  int64_t positions_ = 0;
  int64_t prompt_offset_ = 0;
  // A completion has four arrays. The alternatives are written at once, and these three at the end.
  std::string tokens_, logprobs_, offsets_;
};

}  // namespace yoke
