#include "coordinator/text/jinja/budget.h"

#include "coordinator/text/utf8.h"

namespace yoke::jinja {
namespace {

constexpr size_t kMaxMessageBytes = 2000;

thread_local Budget* current = nullptr;

}  // namespace

void Fail(std::initializer_list<std::string_view> parts, int line) {
  std::string message;
  for (const std::string_view part : parts) {
    message += part.substr(0, kMaxMessageBytes - message.size());
  }
  throw Error(ToValidUtf8(message), line);
}

Budget::Budget(Limits limits) : limits_(limits) { current = this; }

Budget::~Budget() { current = nullptr; }

void Budget::Spend(size_t steps) {
  if (current == nullptr) return;
  current->steps_ += static_cast<int64_t>(steps);
  if (current->steps_ > current->limits_.steps) {
    Fail({"rendering takes more than ", std::to_string(current->limits_.steps), " steps"});
  }
}

Charge::Charge(size_t bytes) : budget_(current) { Add(bytes); }

Charge::~Charge() {
  if (budget_ != nullptr) budget_->bytes_ -= bytes_;
}

void Charge::Add(size_t count, size_t bytes_each) {
  if (budget_ == nullptr) return;
  int64_t bytes = 0;
  if (__builtin_mul_overflow(count, bytes_each, &bytes) ||
      bytes > budget_->limits_.bytes - budget_->bytes_) {
    Fail({"rendering needs more than ", std::to_string(budget_->limits_.bytes >> 20), " MiB"});
  }
  Budget::SpendOnCopy(bytes);
  budget_->bytes_ += bytes;
  bytes_ += bytes;
}

Descent::Descent() {
  if (current == nullptr) return;
  Budget::Spend(1);
  if (current->depth_ == current->limits_.depth) {
    Fail({"rendering recurses more than ", std::to_string(current->depth_), " levels deep"});
  }
  ++current->depth_;
}

Descent::~Descent() {
  if (current != nullptr) --current->depth_;
}

TextBuilder& TextBuilder::operator<<(std::string_view text) {
  charge_.Add(text.size());
  text_ += text;
  return *this;
}

void TextBuilder::Repeat(std::string_view text, int64_t times) {
  if (times <= 0 || text.empty()) return;
  charge_.Add(times, text.size());
  Budget::SpendOnText(times);
  for (int64_t i = 0; i < times; ++i) text_ += text;
}

}  // namespace yoke::jinja
