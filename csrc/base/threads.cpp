#include "base/threads.h"

#include <atomic>
#include <exception>
#include <new>
#include <numeric>
#include <thread>
#include <utility>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

namespace longtail {
namespace {

SharedMutex& fork_gate = *new SharedMutex;
bool is_forked_child = false;
thread_local size_t budget = 1;

void reset_in_child() {
  new (&fork_gate) SharedMutex;  // The threads that waited on it do not exist here.
  is_forked_child = true;
}

[[maybe_unused]] const int registered =
    pthread_atfork([] { fork_gate.lock(); }, [] { fork_gate.unlock(); }, reset_in_child);

#ifdef _OPENMP
size_t default_threads() { return omp_get_max_threads(); }

// The team is always the whole budget: OpenMP would end and restart threads to resize it.
template <class Worker>
void run_on_threads(size_t threads, const Worker& worker) {
#pragma omp parallel num_threads(static_cast<int>(threads))
  worker();
}
#else
size_t default_threads() { return std::max(1u, std::thread::hardware_concurrency()); }

template <class Worker>
void run_on_threads(size_t threads, const Worker& worker) {
  std::vector<std::thread> others;
  try {
    while (others.size() + 1 < threads) others.emplace_back(worker);
  } catch (const std::exception&) {  // Fewer threads share the same tasks.
  }
  worker();
  for (std::thread& other : others) other.join();
}
#endif

}  // namespace

SharedMutex::SharedMutex() {
  pthread_mutexattr_t plain;
  pthread_mutexattr_init(&plain);
  pthread_mutexattr_setpshared(&plain, PTHREAD_PROCESS_SHARED);
  pthread_mutex_init(&turnstile_, &plain);
  pthread_mutexattr_destroy(&plain);
  pthread_rwlockattr_t readers;
  pthread_rwlockattr_init(&readers);
  pthread_rwlockattr_setpshared(&readers, PTHREAD_PROCESS_SHARED);
  pthread_rwlock_init(&mutex_, &readers);
  pthread_rwlockattr_destroy(&readers);
}

SharedMutex::~SharedMutex() {
  pthread_rwlock_destroy(&mutex_);
  pthread_mutex_destroy(&turnstile_);
}

Call::Call(int threads) {
  fork_gate.lock_shared();
  budget = is_forked_child ? 1 : threads > 0 ? threads : default_threads();
}

Call::~Call() {
  budget = 1;
  fork_gate.unlock_shared();
}

size_t thread_budget() { return budget; }

void run_tasks(size_t n, const std::function<void(size_t)>& task) {
  if (n <= 1 || budget == 1) {
    for (size_t i = 0; i < n; ++i) task(i);
    return;
  }
  std::atomic<size_t> next = 0;
  std::mutex mutex;
  std::exception_ptr error;
  size_t failed = n;
  const size_t threads = std::exchange(budget, 1);
  run_on_threads(threads, [&] {
    for (size_t i; (i = next.fetch_add(1, std::memory_order_relaxed)) < n;) {
      try {
        task(i);
      } catch (...) {
        std::lock_guard lock(mutex);
        if (i < failed) std::tie(failed, error) = std::pair(i, std::current_exception());
      }
    }
  });
  budget = threads;
  if (error) std::rethrow_exception(error);
}

void run_jobs(std::span<const size_t> costs, const std::function<void(size_t)>& job) {
  const size_t total = std::accumulate(costs.begin(), costs.end(), size_t{0});
  const bool serial = budget == 1 || total < 2 * kTaskCost;
  const size_t speed_up = std::min<size_t>(budget, 4);  // Of a job alone: part of each is serial.
  std::vector<size_t> shared;
  shared.reserve(costs.size());
  for (size_t i = 0; i < costs.size(); ++i) {
    const bool too_large = costs[i] >= 4 * kTaskCost && 4 * costs[i] * speed_up > 5 * total;
    if (serial || too_large) {
      job(i);
    } else {
      shared.push_back(i);
    }
  }
  // Largest first, so that the threads finish together.
  std::sort(shared.begin(), shared.end(),
            [&](size_t a, size_t b) { return std::pair(costs[b], a) < std::pair(costs[a], b); });
  run_tasks(shared.size(), [&](size_t i) { job(shared[i]); });
}

}  // namespace longtail
