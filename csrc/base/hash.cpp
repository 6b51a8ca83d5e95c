#include "base/hash.h"

#include <atomic>
#include <random>

namespace longtail {
namespace {

std::atomic<uint64_t> next_salt = [] {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}();

}  // namespace

uint64_t random_salt() { return mix64(next_salt.fetch_add(1, std::memory_order_relaxed)); }

}  // namespace longtail
