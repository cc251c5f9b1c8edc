// Assertions on absl::Status and absl::StatusOr.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <utility>

#include "common/base/status.h"

namespace yoke::testing {

inline const absl::Status& StatusOf(const absl::Status& status) { return status; }
template <typename T>
const absl::Status& StatusOf(const absl::StatusOr<T>& result) {
  return result.status();
}

// Matches a failure whose message contains `text`.
MATCHER_P(FailsWith, text, "fails with a message that contains \"" + std::string(text) + "\"") {
  const absl::Status& status = StatusOf(arg);
  *result_listener << "whose status is " << status;
  return !status.ok() && std::string(status.message()).find(text) != std::string::npos;
}

}  // namespace yoke::testing

#define ASSERT_OK(expression) ASSERT_EQ(::yoke::testing::StatusOf(expression), absl::OkStatus())
#define EXPECT_OK(expression) EXPECT_EQ(::yoke::testing::StatusOf(expression), absl::OkStatus())

#define ASSERT_OK_AND_ASSIGN(target, expression)      \
  auto YOKE_CONCAT(result_, __LINE__) = (expression); \
  ASSERT_OK(YOKE_CONCAT(result_, __LINE__));          \
  target = *std::move(YOKE_CONCAT(result_, __LINE__))  // NOLINT(bugprone-macro-parentheses)
