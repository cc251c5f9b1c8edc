#include "kernels/cpu/thread_pool.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <chrono>
#include <ctime>

#include "tests/support/status_matchers.h"

namespace yoke::cpu {
namespace {

using namespace std::chrono_literals;
using testing::FailsWith;

TEST(ThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  const size_t threads = std::thread::hardware_concurrency() + 5;
  ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create(std::vector<int>(threads, -1)));
  for (int job = 0; job < 5000; ++job) {
    std::vector<int> prefills(job % 70);
    pool->Run(job % 70, [&](int task, int /*thread*/) { ++prefills[task]; });
    ASSERT_EQ(prefills, std::vector<int>(job % 70, 1)) << "job " << job;
  }
}

TEST(ThreadPool, SleepsWhenIdleAndWakesEveryThread) {
  ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create({-1, -1, -1}));
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(200ms);
  EXPECT_LT(std::clock() - before, CLOCKS_PER_SEC / 20);

  // Each task waits for the others, so all three threads must take one.
  std::atomic<int> arrived = 0;
  pool->Run(3, [&](int /*task*/, int thread) {
    arrived |= 1 << thread;
    for (int wait = 0; wait < 10000 && arrived != 7; ++wait) std::this_thread::sleep_for(1ms);
  });
  EXPECT_EQ(arrived, 7);
}

TEST(ThreadPool, PinsItsThreads) {
  // On a thread of its own, so that later tests keep all their CPUs.
  std::thread([] {
    const int cpu = sched_getcpu();
    ASSERT_OK_AND_ASSIGN(const auto pool, ThreadPool::Create({cpu, cpu}));
    pool->Run(20, [&](int /*task*/, int /*thread*/) {
      cpu_set_t allowed;
      sched_getaffinity(0, sizeof(allowed), &allowed);
      EXPECT_TRUE(CPU_COUNT(&allowed) == 1 && CPU_ISSET(cpu, &allowed));
      std::this_thread::sleep_for(1ms);
    });
  }).join();
}

TEST(ThreadPool, NamesACpuThatItCannotUse) {
  EXPECT_THAT(ThreadPool::Create({-1, 100000}), FailsWith("CPU 100000"));
  EXPECT_THAT(ThreadPool::Create({}), FailsWith("at least one CPU"));
}

TEST(ThreadPool, TheCallerRunsAnErrandOnceWhileTheOthersWork) {
  const auto pool = ThreadPool::Create(std::vector(3, -1)).value();
  std::atomic<int> tasks = 0;
  int errands = 0;
  pool->SetErrand([&] {
    while (tasks < 1001) std::this_thread::yield();
    ++errands;
  });
  for (const int size : {1, 1000, 1000}) pool->Run(size, [&](int, int) { ++tasks; });
  EXPECT_EQ(errands, 1);
}

}  // namespace
}  // namespace yoke::cpu
