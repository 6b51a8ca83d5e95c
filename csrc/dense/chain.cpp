#include "dense/chain.h"

#include <stdexcept>

#include "base/buffer.h"
#include "base/threads.h"
#include "kernels/dispatch.h"

namespace longtail::dense {
namespace {

constexpr size_t kTile = 512;
constexpr size_t kRegister = kTile + 16;  // Apart by a cache line more, to use every cache set.
constexpr size_t kTilesInBlock = 64;

size_t bytes_of(Element type) {
  return type == Element::kFloat ? 4 : type == Element::kBool ? 1 : 2;
}

struct Tile {
  size_t row, rows, column, columns;
  size_t size() const { return rows * columns; }
};

}  // namespace

// One run. A block is a stack of tiles, and the unit of work. Blocks depend on the shape alone, and
// so do the sums.
class Chain::Pass {
 public:
  Pass(const Chain& chain, Shape shape, std::span<const Operand> operands,
       std::span<const Target> targets)
      : chain_(chain),
        operands_(operands),
        targets_(targets),
        middle_(shape[1]),
        rows_(shape[0] * shape[1]),
        columns_(shape[2]),
        flat_(shape[0] == 1),
        tile_rows_(std::max<size_t>(1, kTile / std::max<size_t>(1, columns_))),
        block_rows_(tile_rows_ * kTilesInBlock),
        blocks_((rows_ + block_rows_ - 1) / block_rows_) {
    assign_registers();
  }

  void run() {
    const size_t cost = std::min(rows_, block_rows_) * columns_ * (2 + chain_.steps_.size()) / 4;
    parallel_for(blocks_, cost, [&](size_t begin, size_t end) {
      Buffer<float> registers(register_count_ * kRegister + 1);
      std::vector<const float*> values(steady_.size());
      for (size_t column = 0; column == 0 || column < columns_; column += kTile) {
        run_blocks({begin, end}, column, registers.data(), values.data());
      }
    });
    for (size_t i = 0; i < targets_.size(); ++i) {
      if (chain_.results_[i].keep == Keep::kColumnSums) add_blocks(i);
    }
  }

 private:
  // A steady value is the same in every row. It is worked out once, and keeps its register.
  void assign_registers() {
    for (const Operand& x : operands_) {
      steady_.push_back(x.strides[0] == 0 && x.strides[1] == 0);
      register_.push_back(register_count_++);
    }
    std::vector<size_t> free;
    for (size_t i = 0; i < chain_.steps_.size(); ++i) {
      const auto& [a, b, c] = chain_.steps_[i].sources;
      const auto release = [&](size_t value) {
        if (!steady_[value] && chain_.last_use_[value] == i) free.push_back(register_[value]);
      };
      release(a);
      if (b != a) release(b);
      if (c != a && c != b) release(c);
      steady_.push_back(steady_[a] && steady_[b] && steady_[c]);
      const bool fresh = steady_.back() || free.empty();
      register_.push_back(fresh ? register_count_++ : free.back());
      if (!fresh) free.pop_back();
    }
    for (const Result& result : chain_.results_) {
      const bool sums = result.keep == Keep::kColumnSums;
      accumulator_.push_back(sums ? register_count_++ : 0);
      block_sums_.emplace_back(sums ? blocks_ * columns_ : 0);
    }
  }

  void run_blocks(Range blocks, size_t column, float* registers, const float** values) const {
    const size_t columns = std::min(kTile, columns_ - column);
    evaluate({0, std::min(rows_, tile_rows_), column, columns}, true, registers, values);
    for (size_t block = blocks.begin; block < blocks.end; ++block) {
      const size_t begin = block * block_rows_, end = std::min(rows_, begin + block_rows_);
      for (size_t row = begin; row < end; row += tile_rows_) {
        const Tile tile = {row, std::min(tile_rows_, end - row), column, columns};
        evaluate(tile, false, registers, values);
        // Sums first: a value that is summed may be an operand that a target overwrites.
        for (size_t i = 0; i < targets_.size(); ++i) sum(i, tile, row == begin, registers, values);
        for (size_t i = 0; i < targets_.size(); ++i) store(i, tile, values);
      }
      for (size_t i = 0; i < targets_.size(); ++i) {
        if (chain_.results_[i].keep != Keep::kColumnSums) continue;
        const float* sums = registers + accumulator_[i] * kRegister;
        float* out = block_sums_[i].data() + block * columns_ + column;
        for (size_t row = 0; row < std::min(tile_rows_, end - begin); ++row, sums += columns) {
          kernels_.apply(row ? Op::kAdd : Op::kCopy, sums, out, out, out, columns);
        }
      }
    }
  }

  void evaluate(Tile tile, bool steady, float* registers, const float** values) const {
    size_t value = 0;
    for (const Operand& x : operands_) {
      if (steady_[value] == steady) {
        values[value] = load(x, tile, registers + register_[value] * kRegister);
      }
      ++value;
    }
    for (const auto& [op, from] : chain_.steps_) {
      if (steady_[value] == steady) {
        float* out = registers + register_[value] * kRegister;
        kernels_.apply(op, values[from[0]], values[from[1]], values[from[2]], out, tile.size());
        values[value] = out;
      }
      ++value;
    }
  }

  // The tile's elements, end to end: where they are if they lie so, else copied to `spare`.
  const float* load(const Operand& x, Tile tile, float* spare) const {
    if (tile.size() == 0) return spare;
    const auto [outer, middle, inner] = x.strides;
    const bool even = flat_ || outer == middle * middle_;
    const auto start = [&](size_t row) {
      const size_t offset = even ? row * middle : row / middle_ * outer + row % middle_ * middle;
      return static_cast<const char*>(x.data) + (offset + tile.column * inner) * bytes_of(x.type);
    };
    if (tile.rows == 1 || (even && (columns_ == 1 || middle == inner * columns_))) {
      const size_t stride = columns_ == 1 && tile.rows > 1 ? middle : inner;
      if (x.type == Element::kFloat && stride == 1) {
        return reinterpret_cast<const float*>(start(tile.row));
      }
      kernels_.load(x.type, start(tile.row), 0, stride, 1, tile.size(), spare);
      return spare;
    }
    for (size_t done = 0, rows; done < tile.rows; done += rows) {
      const size_t row = tile.row + done;
      rows = even ? tile.rows : std::min(tile.rows - done, middle_ - row % middle_);
      kernels_.load(x.type, start(row), middle, inner, rows, tile.columns,
                    spare + done * tile.columns);
    }
    return spare;
  }

  void sum(size_t i, Tile tile, bool first, float* registers, const float** values) const {
    const float* x = values[chain_.results_[i].value];
    if (chain_.results_[i].keep == Keep::kColumnSums) {
      float* sums = registers + accumulator_[i] * kRegister;
      kernels_.apply(first ? Op::kCopy : Op::kAdd, x, sums, sums, sums, tile.size());
    } else if (chain_.results_[i].keep == Keep::kRowSums) {
      float* sums = static_cast<float*>(targets_[i].data) + tile.row;
      kernels_.row_sums(x, tile.rows, tile.columns, sums, tile.column > 0);
    }
  }

  void store(size_t i, Tile tile, const float** values) const {
    if (chain_.results_[i].keep != Keep::kAll) return;
    const auto [data, type, stride] = targets_[i];
    const float* x = values[chain_.results_[i].value];
    char* out = static_cast<char*>(data) + (tile.row * stride + tile.column) * bytes_of(type);
    if (stride == tile.columns) return kernels_.store(type, x, 1, tile.size(), out, 0);
    kernels_.store(type, x, tile.rows, tile.columns, out, stride);
  }

  void add_blocks(size_t i) const {
    std::vector<double> totals(columns_);
    for (size_t block = 0; block < blocks_; ++block) {
      for (size_t j = 0; j < columns_; ++j) totals[j] += block_sums_[i][block * columns_ + j];
    }
    std::copy(totals.begin(), totals.end(), static_cast<float*>(targets_[i].data));
  }

  const Kernels& kernels_ = *kernels().dense;
  const Chain& chain_;
  const std::span<const Operand> operands_;
  const std::span<const Target> targets_;
  const size_t middle_, rows_, columns_;
  const bool flat_;
  const size_t tile_rows_, block_rows_, blocks_;
  std::vector<char> steady_;
  std::vector<size_t> register_, accumulator_;
  size_t register_count_ = 0;
  std::vector<Buffer<float>> block_sums_;
};

Chain::Chain(size_t operands, std::vector<Step> steps, std::vector<Result> results)
    : operands_(operands),
      steps_(std::move(steps)),
      results_(std::move(results)),
      last_use_(operands + steps_.size()) {
  const auto use = [&](size_t value, size_t step) {
    if (value >= operands_ + step) throw std::invalid_argument("a chain uses an unknown value");
    last_use_[value] = step;
  };
  for (size_t i = 0; i < steps_.size(); ++i) {
    for (const size_t value : steps_[i].sources) use(value, i);
  }
  for (const Result& result : results_) use(result.value, steps_.size());
}

void Chain::run(Shape shape, std::span<const Operand> operands,
                std::span<const Target> targets) const {
  Pass(*this, shape, operands, targets).run();
}

}  // namespace longtail::dense
