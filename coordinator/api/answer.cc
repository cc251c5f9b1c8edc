#include "coordinator/api/answer.h"

#include <nlohmann/json.hpp>

#include "absl/strings/str_cat.h"
#include "coordinator/text/json_text.h"

namespace yoke {

std::string Answer::TypedEvent(const Json& data) {
  return absl::StrCat("event: ", data["type"].get<std::string>(), "\ndata: ", DumpJson(data),
                      "\n\n");
}

}  // namespace yoke
