// The messages between shards and working copies.
#include "bindings/cells.h"
#include "exchange/owners.h"
#include "exchange/payload.h"
#include "exchange/pull.h"
#include "exchange/push.h"

namespace longtail::bindings {
namespace {

using exchange::Message;
using exchange::Parcel;
using Bytes = Array<const uint8_t>;
using Dims = std::vector<uint32_t>;  // Of an Apart.

Message message_of(const Bytes& bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

std::vector<Message> messages_of(const std::vector<Bytes>& arrays) {
  std::vector<Message> messages;
  for (const Bytes& bytes : arrays) messages.push_back(message_of(bytes));
  return messages;
}

void require_shards(size_t shards) {
  require(shards >= 1 && shards <= exchange::kMostShards, "shards is out of range");
}

template <class Work>
auto locked(const std::vector<Table*>& tables, TableLock::Access access, int threads,
            const Work& work) {
  require_distinct(tables);
  const Outside outside(threads);
  const TableLock lock(tables, access);
  return work();
}

nb::tuple to_python(Parcel parcel) {
  return nb::make_tuple(to_numpy(std::move(parcel.data)), parcel.sizes);
}

nb::tuple ask(const std::vector<std::tuple<uint32_t, uint32_t, std::vector<Keys>>>& given,
              size_t shards, int threads) {
  require_shards(shards);
  std::vector<exchange::Wanted> wanted;
  for (const auto& [table, dim, arrays] : given) {
    wanted.push_back({table, dim, {}});
    for (const Keys& keys : arrays) wanted.back().keys.push_back(span_of(keys));
  }
  return to_python(
      locked({}, TableLock::kRead, threads, [&] { return exchange::ask(wanted, shards); }));
}

nb::tuple answer(const std::vector<Table*>& tables, const std::vector<Bytes>& asked,
                 const Dims& apart, int threads) {
  return to_python(locked(tables, TableLock::kRead, threads,
                          [&] { return exchange::answer(tables, messages_of(asked), {apart}); }));
}

void fill(const std::vector<Table*>& copies, const std::vector<Bytes>& asked,
          const std::vector<Bytes>& answers, const Dims& apart, int threads) {
  locked(copies, TableLock::kWrite, threads,
         [&] { exchange::fill(copies, messages_of(asked), messages_of(answers), {apart}); });
}

nb::tuple take(const std::vector<Table*>& copies, const std::vector<uint32_t>& numbers,
               const device::Mirrors& apart, size_t shards, int threads) {
  require_shards(shards);
  require_tables(apart);
  require(numbers.size() == copies.size(), "each copy needs a number");
  std::vector<const device::Tally*> tallies(copies.size());
  for (const auto& mirror : apart) {
    const size_t t = std::ranges::find(copies, mirror->table.get()) - copies.begin();
    require(t < copies.size(), "a mirror is of none of the copies");
    tallies[t] = mirror->pending.tally.get();
  }
  return to_python(locked(copies, TableLock::kWrite, threads,
                          [&] { return exchange::take(copies, numbers, tallies, shards); }));
}

void give(const std::vector<Table*>& tables, const std::vector<Bytes>& messages, float scale,
          const Dims& apart, int threads) {
  locked(tables, TableLock::kWrite, threads,
         [&] { exchange::give(tables, messages_of(messages), scale, {apart}); });
}

std::shared_ptr<device::Payload> payload(const std::vector<Bytes>& messages, const Dims& apart) {
  const Outside outside;
  return std::make_shared<device::Payload>(exchange::payload_of(messages_of(messages), {apart}));
}

nb::object owners(Keys keys, size_t shards) {
  require_shards(shards);
  Buffer<uint32_t> found(keys.size());
  outside([&] {
    for (size_t i = 0; i < found.size(); ++i) found[i] = exchange::owner_of(keys.data()[i], shards);
  });
  return to_numpy(std::move(found));
}

}  // namespace

void bind_exchange(nb::module_ module) {
  module.def("owners", owners);
  module.def("ask", ask);
  module.def("answer_bytes", [](Bytes asked, const Dims& apart) {
    return exchange::answer_bytes(message_of(asked), {apart});
  });
  module.def("answer", answer);
  module.def("fill", fill);
  module.def("take", take);
  module.def("give", give);
  module.def("payload", payload);
}

}  // namespace longtail::bindings
