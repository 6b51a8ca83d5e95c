// Reads records of any size from the pages that hold them. docs/bundle-format.md specifies those.
#include <cstring>

#include "bindings/cells.h"
#include "keys/distinct.h"

namespace longtail::bindings {
namespace {

constexpr size_t kPage = 128;
constexpr size_t kHeader = 16;                  // The record's size, and its key.
constexpr uint64_t kStep = 0x6c6f6e677461696d;  // From the key of one page to that of the next.

using PageArray = Array<const uint8_t, 2>;

PageArray fetch(nb::handle pages, std::span<const int64_t> keys) {
  const nb::tuple answer(pages(to_numpy(Buffer<int64_t>(keys))));
  auto found = nb::cast<PageArray>(answer[1]);
  require(found.shape(0) == keys.size() && found.shape(1) == kPage, "the pages do not fit");
  return found;
}

size_t pages_for(size_t size) { return size ? (kHeader + size + kPage - 1) / kPage : 0; }

// Each distinct key's record, on whole pages, and then `missing`.
struct Gathered {
  Gathered(nb::handle pages, std::span<const int64_t> keys, std::string_view missing)
      : starts(keys.size()), sizes(keys.size()) {
    const PageArray heads = fetch(pages, keys);
    Buffer<int64_t> later;
    for (size_t i = 0; i < keys.size(); ++i) {
      int64_t header[2];
      std::memcpy(header, &heads(i, 0), kHeader);
      sizes[i] = header[1] == keys[i] ? header[0] : 0;  // Only a first page has its own key in it.
      require(sizes[i] >= 0 && sizes[i] <= UINT32_MAX, "a record is damaged");
      starts[i] = end + kHeader;
      end += pages_for(sizes[i]) * kPage;
      for (size_t n = 1; n < pages_for(sizes[i]); ++n) later.push_back(keys[i] + n * kStep);
    }
    const PageArray tails = later.empty() ? heads : fetch(pages, later);
    data.resize(end + missing.size());
    const uint8_t* tail = tails.data();
    for (size_t i = 0; i < keys.size(); ++i) {
      if (sizes[i] == 0) continue;
      const size_t more = (pages_for(sizes[i]) - 1) * kPage;
      std::copy_n(tail, more, std::copy_n(&heads(i, 0), kPage, &data[starts[i] - kHeader]));
      tail += more;
    }
    std::ranges::copy(missing, data.begin() + end);
  }

  Buffer<uint8_t> data;
  Buffer<int64_t> starts, sizes;
  size_t end = 0;  // Of the records.
};

nb::tuple read_records(nb::handle pages, Keys keys, std::optional<Keys> offsets,
                       std::optional<Bytes> missing) {
  require(keys.size() <= kMaxBatch && (!offsets || offsets->size() > 0), "the bags do not fit");
  const Distinct distinct(span_of(keys));
  Gathered found(pages, distinct.keys, missing ? view_of(*missing) : "");
  const size_t rows = offsets ? offsets->size() - 1 : keys.size();
  Buffer<int64_t> starts(rows, found.end), sizes(rows, 0);
  for (size_t row = 0; row < rows; ++row) {
    const size_t place = offsets ? (*offsets)(row) : row;
    if (offsets && (*offsets)(row + 1) == (*offsets)(row)) continue;
    require(place < keys.size(), "the bags do not fit");
    const size_t slot = distinct.slots[place];
    if ((sizes[row] = found.sizes[slot])) starts[row] = found.starts[slot];
  }
  return nb::make_tuple(to_numpy(std::move(found.data)), to_numpy(std::move(starts)),
                        to_numpy(std::move(sizes)));
}

}  // namespace

void bind_pages(nb::module_& module) {
  module.attr("PAGE_BYTES") = kPage;
  module.attr("PAGE_HEADER_BYTES") = kHeader;
  module.attr("PAGE_STEP") = kStep;
  module.def("read_records", read_records, nb::arg(), nb::arg(), nb::arg().none(),
             nb::arg().none());
}

}  // namespace longtail::bindings
