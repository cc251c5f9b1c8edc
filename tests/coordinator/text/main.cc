// text_probe [MODEL] answers each line of JSON on its input with one on its output:
//   {"text": ...}                        {"ids": ..., "decoded": ..., "end_ids": ...}
//   {"text": ..., "timed": true}         {"seconds": ...}, of the processor's time
//   {"variables": ..., "template": ...}  {"text": ...}, by the model's template if none is given
//   {"sampling": true}                   {"temperature": ..., "top_k": ..., "warnings": ...}
// or else with {"error": ...}.
#include <ctime>
#include <iostream>
#include <nlohmann/json.hpp>

#include "coordinator/chat/text_model.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

absl::StatusOr<Json> Answer(const Json& request, const absl::StatusOr<TextModel>& model) {
  if (!request.contains("template")) RETURN_IF_ERROR(model.status());
  if (request.contains("variables")) {
    ASSIGN_OR_RETURN(const ChatTemplate chat, request.contains("template")
                                                  ? ChatTemplate::Create({request["template"]})
                                                  : model->chat_template);
    ASSIGN_OR_RETURN(const std::string text, chat.Render(request["variables"]));
    return Json{{"text", text}};
  }
  if (request.contains("sampling")) {
    return Json{{"temperature", model->sampling.temperature.value_or(1)},
                {"top_k", model->sampling.top_k.value_or(0)},
                {"warnings", model->sampling.warnings}};
  }
  const std::clock_t start = std::clock();
  ASSIGN_OR_RETURN(const auto ids,
                   model->tokenizer.Encode(request["text"].get<std::string>(),
                                           {.add_bos = request.value("bos", true)}));
  const double seconds = static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  if (request.contains("timed")) return Json{{"seconds", seconds}};
  return Json{{"ids", ids},
              {"decoded", model->tokenizer.Decode(ids)},
              {"end_ids", model->tokenizer.end_ids()}};
}

}  // namespace
}  // namespace yoke

int main(int argc, char** argv) {
  const auto model = yoke::LoadTextModel(argc > 1 ? argv[1] : "");
  for (std::string line; std::getline(std::cin, line);) {
    const auto answer = yoke::Answer(yoke::Json::parse(line), model);
    std::cout << answer.value_or(yoke::Json{{"error", std::string(answer.status().message())}})
              << "\n";
  }
}
