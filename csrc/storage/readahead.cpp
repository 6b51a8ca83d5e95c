#include "storage/readahead.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "storage/scattered.h"

namespace longtail {
namespace {

constexpr size_t kMostWaiting = 128;  // Each holds a descriptor.

struct Request {
  int descriptor;
  std::shared_ptr<Fetch> fetch;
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

void fulfil(int descriptor, Fetch& fetch, ScatteredReader& reader) {
  if (fetch.data.empty()) {
    for (const size_t offset : fetch.offsets) start_caching(descriptor, offset, fetch.bytes);
    return;
  }
  try {
    reader.read(descriptor, fetch.offsets, fetch.bytes, fetch.data.data());
  } catch (const std::bad_alloc&) {  // The lookup reads what is missing.
  }
}

void serve(Queue* from) {
  ScatteredReader reader;
  for (;;) {
    std::unique_lock lock(from->mutex);
    from->filled.wait(lock, [&] { return !from->requests.empty(); });
    Request request = std::move(from->requests.front());
    from->requests.pop_front();
    lock.unlock();
    fulfil(request.descriptor, *request.fetch, reader);
    close(request.descriptor);
    request.fetch->done = true;
    request.fetch->done.notify_all();
  }
}

}  // namespace

bool read_ahead(int descriptor, std::shared_ptr<Fetch> fetch) noexcept {
  const std::lock_guard lock(queue->mutex);
  if (queue->requests.size() >= kMostWaiting) return false;
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, 0);
  if (copy < 0) return false;
  try {
    if (!queue->served) std::thread(serve, queue).detach();
    queue->served = true;
    queue->requests.push_back({copy, std::move(fetch)});
    queue->filled.notify_one();
    return true;
  } catch (const std::exception&) {
    close(copy);
    return false;
  }
}

}  // namespace longtail
