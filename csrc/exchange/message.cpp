#include "exchange/message.h"

#include <cstring>

#include "base/fault.h"
#include "keys/distinct.h"

namespace longtail::exchange {
namespace {

constexpr size_t kWidest = size_t{1} << 24;

size_t key_bytes(const Head& head) {
  return head.kind == Head::kAnswer ? 0 : 8 * size_t{head.size};
}
size_t count_bytes(const Head& head) { return head.kind == Head::kAsk ? 0 : 8 * size_t{head.size}; }

Section section_at(char* start, const Head& head) {
  char* keys = start + sizeof(Head);
  char* counts = keys + key_bytes(head);
  if (head.kind == Head::kAsk) return {head, reinterpret_cast<int64_t*>(keys), nullptr, nullptr};
  return {head, head.kind == Head::kAnswer ? nullptr : reinterpret_cast<int64_t*>(keys),
          reinterpret_cast<int64_t*>(counts), reinterpret_cast<float*>(counts + count_bytes(head))};
}

}  // namespace

size_t Head::bytes() const {
  const size_t floats = kind == kAsk ? 0 : size_t{size} * dim;
  return sizeof(Head) + key_bytes(*this) + count_bytes(*this) + (floats + 1) / 2 * 8;
}

std::vector<Section> sections_of(Message message) {
  std::vector<Section> sections;
  while (!message.empty()) {
    Head head;
    if (message.size() < sizeof(Head) || reinterpret_cast<uintptr_t>(message.data()) % 8) {
      throw Fault{"bad_message"};
    }
    std::memcpy(&head, message.data(), sizeof(Head));
    if (head.kind > Head::kProposal || head.dim > kWidest || head.size > kMaxBatch ||
        head.bytes() > message.size()) {
      throw Fault{"bad_message"};
    }
    sections.push_back(section_at(const_cast<char*>(message.data()), head));
    message = message.subspan(head.bytes());
  }
  return sections;
}

Parcel::Parcel(const std::vector<std::vector<Head>>& heads)
    : sizes(heads.size()), sections(heads.size()) {
  size_t total = 0;
  for (size_t m = 0; m < heads.size(); ++m) {
    for (const Head& head : heads[m]) sizes[m] += head.bytes();
    total += sizes[m];
  }
  data.resize(total);
  char* next = data.data();
  for (size_t m = 0; m < heads.size(); ++m) {
    for (const Head& head : heads[m]) {
      std::memset(next + head.bytes() - 8, 0, 8);  // Any padding.
      std::memcpy(next, &head, sizeof(Head));
      sections[m].push_back(section_at(next, head));
      next += head.bytes();
    }
  }
}

}  // namespace longtail::exchange
