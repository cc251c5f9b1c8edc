#include "coordinator/text/json_text.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"

namespace yoke {
namespace {

using Json = nlohmann::ordered_json;

// Copying and printing a value recurse, so deeper input could exhaust a thread's stack.
constexpr size_t kMaxDepth = 64;
// Each string, array and object is an allocation that is many times the size of its text.
constexpr int kMaxAllocations = 500'000;

// The library's message less its identifier and its quotation of the input, which has no bound.
std::string Reason(const std::string& message) {
  constexpr size_t kMaxBytes = 200;
  const std::string reason = message.substr(message.find("] ") + 2, kMaxBytes);
  return reason.substr(0, reason.find("; last read"));
}

// `parts` has keys and values in turn. A repeated key keeps its first place and its last value.
Json MakeObject(Json::array_t& parts) {
  Json::object_t members;
  members.reserve(parts.size() / 2);
  std::unordered_map<std::string_view, Json*, absl::Hash<std::string_view>> values;
  for (size_t i = 0; i < parts.size(); i += 2) {
    const auto& key = parts[i].get_ref<const std::string&>();
    Json*& value = values[key];
    if (value == nullptr) value = &members.emplace_back(key, nullptr).second;
    *value = std::move(parts[i + 1]);
  }
  return Json(std::move(members));
}

// The library's own builder searches an ordered object for each new key, and copies all of its
// members whenever it grows. This one makes each object once, when its members are known.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& text) override { return CountAllocation() && Add(std::move(text)); }
  bool key(std::string& text) override { return string(text); }
  bool binary(binary_t& /*bytes*/) override { return false; }  // Text has none.
  bool start_array(size_t /*size*/) override { return Open(); }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool end_array() override { return Close(std::move(open_.back())); }
  bool end_object() override { return Close(MakeObject(open_.back())); }
  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    return Fail("is not valid JSON: " + Reason(error.what()));
  }

  Json& value() { return open_.front().front(); }
  const std::string& complaint() const { return complaint_; }

 private:
  bool Add(Json value) {
    open_.back().push_back(std::move(value));
    return true;
  }

  bool Open() {
    if (open_.size() > kMaxDepth) {
      return Fail(absl::StrCat("is JSON that nests deeper than ", kMaxDepth, " levels"));
    }
    open_.emplace_back();
    return CountAllocation();
  }

  bool Close(Json value) {
    open_.pop_back();
    return Add(std::move(value));
  }

  bool CountAllocation() {
    return ++allocations_ <= kMaxAllocations ||
           Fail(absl::StrCat("has more than ", kMaxAllocations, " strings, arrays and objects"));
  }

  bool Fail(std::string complaint) {
    complaint_ = std::move(complaint);
    return false;
  }

  // The parts so far of the whole text, and of each array or object that is still open.
  std::vector<Json::array_t> open_ = std::vector<Json::array_t>(1);
  int allocations_ = 0;
  std::string complaint_;
};

// 'h' or 'l' if `text` starts with the escape of a high or a low surrogate, and otherwise 0.
char SurrogateAt(std::string_view text) {
  uint32_t unit = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return 0;
  std::from_chars(&text[2], text.data() + 6, unit, 16);
  if (unit < 0xD800 || unit > 0xDFFF) return 0;
  return unit < 0xDC00 ? 'h' : 'l';
}

// JavaScript and Python write half of a surrogate pair where a string was cut, which the library
// refuses. Returns `text` with U+FFFD for each such escape, or nothing if there is none.
std::optional<std::string> ReplaceLoneSurrogates(std::string_view text) {
  std::optional<std::string> mended;
  for (size_t at = 0; (at = text.find('\\', at)) != std::string_view::npos; at += 2) {
    const char half = SurrogateAt(text.substr(at));
    if (half == 'h' && SurrogateAt(text.substr(at + 6)) == 'l') {
      at += 6;
    } else if (half != 0) {
      if (!mended) mended = text;
      mended->replace(at + 2, 4, "fffd");
    }
  }
  return mended;
}

}  // namespace

absl::StatusOr<Json> ParseJsonValue(std::string_view text, const std::string& name) {
  const std::optional<std::string> mended = ReplaceLoneSurrogates(text);
  if (mended) text = *mended;
  Builder builder;
  if (!Json::sax_parse(text, &builder)) {
    return absl::InvalidArgumentError(name + " " + builder.complaint());
  }
  return absl::StatusOr<Json>(absl::in_place, std::move(builder.value()));
}

absl::StatusOr<Json> ParseJsonObject(std::string_view text, const std::string& name) {
  absl::StatusOr<Json> value = ParseJsonValue(text, name);
  if (value.ok() && !value->is_object()) {
    return absl::InvalidArgumentError(name + " must be a JSON object");
  }
  return value;
}

std::string DumpJson(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

const Json& MemberOf(const Json& object, std::string_view key) {
  static const Json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

}  // namespace yoke
