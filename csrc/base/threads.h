// Locks and parallel loops. No result may depend on how the work is split.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <cstddef>
#include <functional>
#include <mutex>
#include <shared_mutex>
#include <span>

namespace longtail {

// A readers-writer lock on which a stream of readers cannot starve a writer. Not recursive. In
// memory that processes share, it holds among them.
class SharedMutex {
 public:
  SharedMutex();
  SharedMutex(const SharedMutex&) = delete;
  ~SharedMutex();

  void lock() { queue_for(pthread_rwlock_wrlock); }
  void lock_shared() { queue_for(pthread_rwlock_rdlock); }
  void unlock() { pthread_rwlock_unlock(&mutex_); }
  void unlock_shared() { pthread_rwlock_unlock(&mutex_); }

 private:
  void queue_for(int (*take)(pthread_rwlock_t*)) {
    pthread_mutex_lock(&turnstile_);
    take(&mutex_);
    pthread_mutex_unlock(&turnstile_);
  }

  pthread_mutex_t turnstile_;
  pthread_rwlock_t mutex_;
};

// Spans one call into the core, and allows it `threads` threads (0: OpenMP's default).
// fork() waits for the calls in progress, so a child inherits no held lock and no half-written
// table. A child always runs on one thread, since OpenMP's pool does not survive a fork.
class Call {
 public:
  explicit Call(int threads);
  Call(const Call&) = delete;
  ~Call();
};

// How many threads the caller may use: 1 inside a parallel loop.
size_t thread_budget();

// Runs task(0) to task(n - 1) on the allowed threads. Rethrows the lowest task's exception.
void run_tasks(size_t n, const std::function<void(size_t)>& task);

// Runs job(i) for each cost. Jobs run side by side, except that one too large to balance runs
// alone and so has all the threads for its own loops. A cost counts floats touched.
void run_jobs(std::span<const size_t> costs, const std::function<void(size_t)>& job);

// Below this cost, waking a thread takes longer than the work.
constexpr size_t kTaskCost = size_t{1} << 15;

// Calls body(begin, end) on ranges that cover [0, n), where one item costs `cost`.
template <class Body>
void parallel_for(size_t n, size_t cost, const Body& body) {
  const size_t threads = thread_budget();
  const size_t tasks = threads == 1 ? 1 : std::min({n * cost / kTaskCost, 4 * threads, n});
  if (tasks <= 1) {
    if (n > 0) body(size_t{0}, n);
    return;
  }
  run_tasks(tasks, [&](size_t task) { body(n * task / tasks, n * (task + 1) / tasks); });
}

}  // namespace longtail
