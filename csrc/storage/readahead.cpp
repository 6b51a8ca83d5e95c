#include "storage/readahead.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace longtail {
namespace {

constexpr size_t kMostWaiting = 128;  // Each holds a descriptor.

struct Request {
  int descriptor;
  std::vector<size_t> offsets;
  size_t bytes;
};

struct Queue {
  std::mutex mutex;
  std::condition_variable filled;
  std::deque<Request> requests;
  bool served = false;
};

// Never freed, since the thread outlives main(). A forked child has no thread, and starts anew.
Queue* queue = new Queue;
[[maybe_unused]] const int registered = pthread_atfork(nullptr, nullptr, [] { queue = new Queue; });

void serve(Queue* from) {
  for (;;) {
    std::unique_lock lock(from->mutex);
    from->filled.wait(lock, [&] { return !from->requests.empty(); });
    Request request = std::move(from->requests.front());
    from->requests.pop_front();
    lock.unlock();
    std::sort(request.offsets.begin(), request.offsets.end());
#ifdef __linux__
    for (size_t offset : request.offsets) {
      posix_fadvise(request.descriptor, offset, request.bytes, POSIX_FADV_WILLNEED);
    }
#endif
    close(request.descriptor);
  }
}

}  // namespace

void read_ahead(int descriptor, std::vector<size_t> offsets, size_t bytes) noexcept {
  const std::lock_guard lock(queue->mutex);
  if (offsets.empty() || queue->requests.size() >= kMostWaiting) return;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return;
  try {
    if (!queue->served) std::thread(serve, queue).detach();
    queue->served = true;
    queue->requests.push_back({copy, std::move(offsets), bytes});
    queue->filled.notify_one();
  } catch (const std::exception&) {
    close(copy);
  }
}

}  // namespace longtail
