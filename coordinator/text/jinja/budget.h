// How the interpreter fails, and what keeps a hostile template within bounds.
//
// Nearly every operation on a value can fail, so inside this folder a failure is a thrown Error.
// ChatTemplate turns it into a status.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace yoke::jinja {

struct Error : std::runtime_error {
  Error(const std::string& message, int line_number) : runtime_error(message), line(line_number) {}

  int line;  // In the template; 0 until known.
};

// Throws an Error whose message is `parts` joined, and cut short if very long.
[[noreturn]] void Fail(std::initializer_list<std::string_view> parts, int line = 0);

// Of values within values and of the template's syntax, so that recursion over either is safe.
inline constexpr int kMaxNesting = 200;

struct Limits {
  int64_t steps = 20'000'000;  // A step is some tens of nanoseconds of work.
  int64_t bytes = int64_t{64} << 20;
  int depth = 1000;  // Of statements and expressions under way, through macro calls.
};

// The allowance of one rendering. While it lives, all that its thread does with values is counted
// against it, and it must outlive those values. With no budget, as in parsing, nothing is counted.
class Budget {
 public:
  explicit Budget(Limits limits);
  Budget(const Budget&) = delete;
  Budget& operator=(const Budget&) = delete;
  ~Budget();

  static void Spend(size_t steps);
  // For going over text a character at a time.
  static void SpendOnText(size_t bytes) { Spend(1 + bytes / 4); }
  // For copying, comparing or searching text in bulk.
  static void SpendOnCopy(size_t bytes) { Spend(1 + bytes / 128); }

  int64_t bytes() const { return bytes_; }
  void set_limits(Limits limits) { limits_ = limits; }

 private:
  friend class Charge;
  friend class Descent;

  Limits limits_;
  int64_t steps_ = 0;
  int64_t bytes_ = 0;
  int depth_ = 0;
};

// Memory that counts against the budget until this is destroyed.
class Charge {
 public:
  explicit Charge(size_t bytes = 0);
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;
  ~Charge();

  void Add(size_t count, size_t bytes_each = 1);

 private:
  Budget* budget_;
  int64_t bytes_ = 0;
};

// One level of recursion, and one step.
class Descent {
 public:
  Descent();
  Descent(const Descent&) = delete;
  Descent& operator=(const Descent&) = delete;
  ~Descent();
};

// A string that is paid for before it grows.
class TextBuilder {
 public:
  TextBuilder& operator<<(std::string_view text);
  void Repeat(std::string_view text, int64_t times);
  std::string Take() { return std::move(text_); }

 private:
  Charge charge_;
  std::string text_;
};

}  // namespace yoke::jinja
