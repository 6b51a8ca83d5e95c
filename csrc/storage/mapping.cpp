#include "storage/mapping.h"

#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <mutex>
#include <new>

#ifdef __linux__
#include <sys/syscall.h>
#endif

#include "base/fault.h"

namespace longtail {
namespace {

thread_local sigjmp_buf* landing = nullptr;  // Set while this thread touches a mapped file.
struct sigaction earlier_action;

void on_bus_error(int signal) {
  if (landing) siglongjmp(*landing, 1);
  sigaction(signal, &earlier_action, nullptr);  // Not ours.
  raise(signal);
}

void catch_bus_errors() {
  static std::once_flag once;
  std::call_once(once, [] {
    struct sigaction action = {};
    action.sa_handler = on_bus_error;
    action.sa_flags = SA_NODEFER;  // The jump restores no signal mask, which would cost a call.
    sigaction(SIGBUS, &action, &earlier_action);
  });
}

char* map_memory(size_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
  return static_cast<char*>(data);
}

int bind_to_node([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes, int node) {
  constexpr int kNodes = 1024, kBits = 8 * sizeof(unsigned long);
  if (node < 0 || node >= kNodes) return EINVAL;
#ifdef __linux__
  constexpr int kBind = 2;  // MPOL_BIND; its header comes with libnuma, which is not needed.
  unsigned long mask[kNodes / kBits] = {};
  mask[node / kBits] = 1ul << node % kBits;
  return syscall(SYS_mbind, data, bytes, kBind, mask, kNodes + 1, 0) == 0 ? 0 : errno;
#else
  return ENOSYS;
#endif
}

}  // namespace

int try_numa_node(int node) {
  char* page = map_memory(1);
  const int error = bind_to_node(page, 1, node);
  munmap(page, 1);
  return error;
}

Mapping::Mapping(const std::string& folder, int numa_node) : numa_node_(numa_node) {
  if (folder.empty()) return;
  file_.emplace(folder);
  catch_bus_errors();
}

Mapping::~Mapping() {
  if (data_) munmap(data_, bytes_);
}

void Mapping::resize(size_t bytes) {
  bytes = std::max<size_t>(bytes, 1);
  if (bytes == bytes_) return;
  data_ = file_ ? remap_file(bytes) : remap_memory(bytes);
  bytes_ = bytes;
}

char* Mapping::remap_file(size_t bytes) {
  file_->allocate(bytes);
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file_->descriptor(), 0);
  if (data == MAP_FAILED) file_->fail("no_room", errno);
  madvise(data, bytes, MADV_RANDOM);
  if (data_) munmap(data_, bytes_);
  return static_cast<char*>(data);
}

char* Mapping::remap_memory(size_t bytes) {
#ifdef __linux__
  if (data_) {  // The node and the advice move with the range.
    void* moved = mremap(data_, bytes_, bytes, MREMAP_MAYMOVE);
    if (moved == MAP_FAILED) throw std::bad_alloc();
    return static_cast<char*>(moved);
  }
#endif
  char* data = map_memory(bytes);
  if (const int error = numa_node_ < 0 ? 0 : bind_to_node(data, bytes, numa_node_)) {
    munmap(data, bytes);
    throw Fault{.kind = "numa_refused", .index = numa_node_, .value = error};
  }
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, MADV_HUGEPAGE);
#endif
  if (data_) {
    std::memcpy(data, data_, std::min(bytes, bytes_));
    munmap(data_, bytes_);
  }
  return data;
}

void Mapping::fail() const {
  if (file_) file_->fail("io_failed", EBADMSG);
  throw Fault{.kind = "io_failed", .value = EBADMSG, .where = "memory"};
}

void Mapping::copy_guarded(void* to, const void* from, size_t bytes) const {
  sigjmp_buf here;
  if (sigsetjmp(here, 0) != 0) {
    landing = nullptr;
    file_->fail("io_failed", EIO);
  }
  landing = &here;
  std::atomic_signal_fence(std::memory_order_seq_cst);
  std::memcpy(to, from, bytes);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  landing = nullptr;
}

}  // namespace longtail
