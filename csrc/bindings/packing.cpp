#include "features/packing.h"

#include "base/hash.h"
#include "bindings/cells.h"

namespace longtail::bindings {
namespace {

using namespace features;

template <class Byte>
std::vector<RowMatrix<Byte>> matrices_of(const std::vector<Array<Byte, 2>>& arrays, size_t rows) {
  std::vector<RowMatrix<Byte>> matrices;
  for (const auto& array : arrays) {
    require(array.shape(0) == rows, "a matrix has the wrong number of rows");
    if (array.size() > 0) matrices.push_back({array.data(), array.shape(1)});
  }
  return matrices;
}

bool rise_within(std::span<const int64_t> offsets, size_t size) {
  uint64_t signs = 0;  // Without comparisons, so that it vectorises.
  for (size_t i = 1; i < offsets.size(); ++i) {
    signs |= offsets[i] | (static_cast<uint64_t>(offsets[i]) - offsets[i - 1]);
  }
  return !offsets.empty() && signs >> 63 == 0 && offsets[0] >= 0 && size_t(offsets.back()) <= size;
}

nb::tuple pack_rows(size_t rows, Keys keys, Keys offsets, Maybe<const float> weights,
                    std::optional<std::pair<Keys, Bytes>> texts,
                    const std::vector<Array<const uint8_t, 2>>& arrays) {
  require(rows > 0 && keys.size() <= UINT32_MAX, "there are no rows or too many keys");
  const auto matrices = matrices_of(arrays, rows);
  const BagsView bags{(offsets.size() - 1) / rows,
                      rows,
                      span_of(keys),
                      offsets.data(),
                      data_of(weights, keys.size()),
                      texts ? texts->first.data() : nullptr,
                      texts ? view_of(texts->second).data() : nullptr};
  Packed packed = outside([&] {
    const bool texts_fit = !texts || (texts->first.size() == keys.size() + 1 &&
                                      rise_within(span_of(texts->first), texts->second.size()));
    if (!texts_fit || !rise_within(span_of(offsets), keys.size())) {
      throw std::invalid_argument("offsets do not fit");
    }
    return pack(bags, matrices);
  });
  return nb::make_tuple(to_numpy(std::move(packed.bytes)), to_numpy(std::move(packed.starts)));
}

nb::tuple unpack_rows(Bytes bytes, Keys starts, size_t features, bool weighted, bool has_text,
                      const std::vector<Array<uint8_t, 2>>& arrays) {
  require(features <= bytes.size(), "there are too many features");
  const auto matrices = matrices_of(arrays, starts.size());
  Encoded all = outside([&] {
    return unpack(view_of(bytes), span_of(starts), features, weighted, has_text, matrices);
  });
  nb::object texts = nb::none();
  if (has_text) {
    texts = nb::make_tuple(to_numpy(std::move(all.text_offsets)), to_numpy(std::move(all.text)));
  }
  return nb::make_tuple(to_numpy(std::move(all.keys)), to_numpy(std::move(all.offsets)),
                        weighted ? to_numpy(std::move(all.weights)) : nb::none(), texts);
}

// Returns the bytes and starts of the rows that `kept` marks, and how many keys they have.
nb::tuple select_rows(Bytes bytes, Keys starts, Array<const bool> kept) {
  require(starts.size() == kept.size() + 1 && rise_within(span_of(starts), bytes.size()),
          "starts do not fit");
  Packed out;
  const size_t keys =
      outside([&] { return select(view_of(bytes), starts.data(), span_of(kept), out); });
  return nb::make_tuple(to_numpy(std::move(out.bytes)), to_numpy(std::move(out.starts)), keys);
}

// Folds each row's bags of the chosen features, and its `words`, into a hash. Runs store these, so
// it can never change.
nb::object hash_rows(Keys keys, Keys offsets, std::vector<size_t> features,
                     Array<const uint32_t, 2> words) {
  const size_t rows = words.shape(0), width = words.shape(1);
  for (const size_t feature : features) {
    require(feature < offsets.size() && (feature + 1) * rows < offsets.size(), "no such feature");
  }
  return to_numpy(outside([&] {
    Buffer<int64_t> hashes;
    hashes.resize(rows);
    const auto fold = [](uint64_t hash, uint64_t word) {
      hash = (hash ^ word) * 0x9e3779b97f4a7c15;
      return hash ^ hash >> 29;
    };
    const uint32_t* word = words.data();
    for (size_t row = 0; row < rows; ++row) hashes[row] = 1;
    for (size_t i = 0; i < width; ++i) {
      for (size_t row = 0; row < rows; ++row)
        hashes[row] = fold(hashes[row], word[row * width + i]);
    }
    const int64_t* key = keys.data();
    for (const size_t feature : features) {
      const int64_t* bounds = offsets.data() + feature * rows;
      if (!rise_within({bounds, rows + 1}, keys.size()))
        throw std::invalid_argument("offsets do not fit");
      for (size_t row = 0; row < rows; ++row) {
        uint64_t hash = static_cast<uint64_t>(hashes[row]) + 0x632be59bd9b4e019;
        for (int64_t i = bounds[row]; i < bounds[row + 1]; ++i) hash = fold(hash, key[i]);
        hashes[row] = hash;
      }
    }
    for (size_t row = 0; row < rows; ++row) hashes[row] = mix64(hashes[row]);
    return hashes;
  }));
}

}  // namespace

void bind_packing(nb::module_& module) {
  module.attr("SLACK") = kPackingSlack;
  module.def("pack", pack_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(),
             nb::arg());
  module.def("unpack", unpack_rows, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
             out_arg("matrices"));
  module.def("select_rows", select_rows);
  module.def("hash_rows", hash_rows);
  module.def("find_rows", [](Bytes bytes, size_t rows) {
    return to_numpy(outside([&] { return find_rows(view_of(bytes), rows); }));
  });
}

}  // namespace longtail::bindings
