// Failures are values: anything that a file, a request or a peer can cause is an absl::Status.
// Only a broken invariant stops the process.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define YOKE_CONCAT_INNER(a, b) a##b
#define YOKE_CONCAT(a, b) YOKE_CONCAT_INNER(a, b)

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status failure = (expression); !failure.ok()) return failure; \
  } while (false)

// ASSIGN_OR_RETURN(const int count, ReadCount());
#define ASSIGN_OR_RETURN(target, ...)                                                       \
  auto YOKE_CONCAT(result_, __LINE__) = (__VA_ARGS__);                                      \
  if (!YOKE_CONCAT(result_, __LINE__).ok()) return YOKE_CONCAT(result_, __LINE__).status(); \
  target = *std::move(YOKE_CONCAT(result_, __LINE__))  // NOLINT(bugprone-macro-parentheses)

#define YOKE_CHECK(condition)                                                                \
  do {                                                                                       \
    if (!(condition)) {                                                                      \
      std::fprintf(stderr, "%s:%d: broken invariant: %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                                          \
    }                                                                                        \
  } while (false)
