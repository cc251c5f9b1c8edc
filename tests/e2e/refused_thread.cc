// For LD_PRELOAD: the thread of `yoke` with the number REFUSED_THREAD fails to start.
#include <dlfcn.h>

#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>

extern "C" int RefusingCreate(void*, const void*, void*, void*) asm("pthread_create");

int RefusingCreate(void* thread, const void* attributes, void* start, void* argument) {
  static std::atomic<int> count = 0;
  if (std::strcmp(program_invocation_short_name, "yoke") == 0 &&
      ++count == std::atoi(std::getenv("REFUSED_THREAD"))) {
    std::fputs("a thread is refused\n", stderr);
    return EAGAIN;
  }
  const auto create =
      reinterpret_cast<decltype(&RefusingCreate)>(dlsym(RTLD_NEXT, "pthread_create"));
  return create(thread, attributes, start, argument);
}
