// Writes the JSON of OpenAI's Responses API.
#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "coordinator/api/answer.h"
#include "coordinator/api/custom_tools.h"
#include "coordinator/api/responses/responses_request.h"

namespace yoke {

// For one choice. The items are the reasoning, and then texts and calls as the model wrote them. A
// whole response is built by the same steps as a stream, so the two are equal.
class ResponsesAnswer final : public Answer {
 public:
  // `call` and `store` must outlive this. A response enters the store before its last bytes are
  // given out, so the client can refer to it at once.
  ResponsesAnswer(const ResponsesCall& call, std::string model, ResponseStore& store);

  void WriteChoice(int choice, const JoinedReply& reply, TextSink write) override;
  std::string OpeningEvents(int prompt_tokens) override;
  std::string Events(int choice, const v1::GenerateResponse& response) override;
  std::string ClosingEvents() override;
  std::string ErrorEvents(int http_status, const absl::Status& error) const override;
  std::string IdleEvent() override;

 private:
  struct ItemKind;

  void AddText(const ItemKind& kind, const std::string& text);
  void AddCall(const v1::ToolCallDelta& piece);
  void OpenItem(const ItemKind& kind, const Json& fields);
  void AddToItem(const std::string& delta);
  void CloseItem(bool is_complete);
  void Finish(const v1::GenerateResponse& last);

  Json ResponseJson(const char* status) const;
  std::string NextEvent(const std::string& type, const Json& fields) const;
  void Emit(const std::string& type, const Json& fields);
  void EmitForItem(const std::string& type, const Json& fields);

  const ResponsesCall& call_;
  const std::string model_;
  ResponseStore& store_;
  const std::string id_;
  const int64_t created_;

  Json output_ = Json::array();
  const ItemKind* open_ = nullptr;  // Of the last item, unless it is closed.
  std::string open_text_;
  CustomInput custom_input_;
  size_t text_bytes_ = 0;
  int open_calls_ = 0;  // Those that have begun, less those that are complete.
  Json final_;

  std::string events_;  // Not yet given out.
  int64_t sequence_ = 0;
  int idle_events_ = 0;
};

}  // namespace yoke
