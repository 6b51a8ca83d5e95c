#include "storage/spill_file.h"

#include <fcntl.h>
#include <sys/uio.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>

#include "base/fault.h"
#include "storage/scattered.h"

namespace longtail {
namespace {

// Repeats a read or write until it is whole. Returns 0 or the error.
template <class Transfer>
int transfer_all(size_t bytes, const Transfer& transfer) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t n = transfer(done);
    if (n < 0 && errno == EINTR) continue;
    if (n <= 0) return n < 0 ? errno : EIO;
    done += n;
  }
  return 0;
}

}  // namespace

SpillFile::~SpillFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

void SpillFile::fail(const char* kind, int error) const {
  throw Fault{.kind = kind, .value = error, .where = folder_};
}

void SpillFile::open() {
#ifdef __linux__
  descriptor_ = ::open(folder_.c_str(), O_TMPFILE | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
#endif
  if (descriptor_ < 0) {  // Not every file system has O_TMPFILE.
    std::string name = folder_ + "/.longtail-XXXXXX";
    descriptor_ = mkostemp(name.data(), O_CLOEXEC);
    if (descriptor_ < 0) fail("no_room", errno);
    unlink(name.c_str());
  }
#ifdef __linux__
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_RANDOM);
#endif
}

int SpillFile::extend(size_t bytes) {
  int error = EINTR;
#ifdef __linux__
  while (error == EINTR) error = posix_fallocate(descriptor_, bytes_, bytes - bytes_);
#else
  error = ftruncate(descriptor_, bytes) == 0 ? 0 : errno;
#endif
  if (error == 0) {
    bytes_ = bytes;
  } else if (ftruncate(descriptor_, bytes_) != 0) {  // Gives back what the attempt took.
    error = errno;
  }
  return error;
}

void SpillFile::allocate(size_t bytes) {
  if (bytes <= bytes_) return;
  if (descriptor_ < 0) open();
  if (const int error = extend(bytes)) fail("no_room", error);
}

void SpillFile::read(size_t offset, void* out, size_t bytes) const {
  const int error = transfer_all(bytes, [&](size_t done) {
    return pread(descriptor_, static_cast<char*>(out) + done, bytes - done, offset + done);
  });
  if (error) fail("io_failed", error);
}

bool SpillFile::read_if_cached([[maybe_unused]] size_t offset, [[maybe_unused]] void* out,
                               [[maybe_unused]] size_t bytes) const {
#ifdef RWF_NOWAIT
  const iovec into = {out, bytes};
  return preadv2(descriptor_, &into, 1, offset, RWF_NOWAIT) == static_cast<ssize_t>(bytes);
#else
  return false;
#endif
}

void SpillFile::start_reading(size_t offset, size_t bytes) const {
  start_caching(descriptor_, offset, bytes);
}

void SpillFile::check_writes() const {
#ifdef __linux__
  // Reports what fsync would, but starts no writing.
  if (descriptor_ < 0 || sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE) == 0)
    return;
  if (errno == EIO || errno == ENOSPC || errno == EDQUOT) fail("io_failed", errno);
#endif
}

void SpillFile::write(size_t offset, const void* data, size_t bytes) const {
  const int error = transfer_all(bytes, [&](size_t done) {
    return pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
  });
  if (error) fail("io_failed", error);
}

}  // namespace longtail
