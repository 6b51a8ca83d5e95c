#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "features/cell.h"
#include "features/records.h"

namespace longtail::features {
namespace {

// Finds separators and line ends 64 bytes at a time, so that a field's length costs no branch.
class Stops {
 public:
  Stops(const char* end, std::string_view separator)
      : end_(end), separator_(separator[0]), whole_(separator) {}

  void seek(const char* at) {
    base_ = at;
    bits_ = scan();
  }
  // The next stop, or the end of the text.
  const char* next() {
    const char* stop = next_byte();
    if (whole_.size() == 1) [[likely]] {
      return stop;
    }
    while (!is_stop(stop)) stop = next_byte();
    seek(past(stop));
    return stop;
  }
  bool is_stop(const char* at) const {
    return at == end_ || *at == '\n' || *at == '\r' ||
           std::string_view(at, end_).starts_with(whole_);
  }
  const char* past(const char* stop) const {
    return stop == end_ ? end_ : stop + (*stop == separator_ ? whole_.size() : 1);
  }

 private:
  const char* next_byte() {
    while (bits_ == 0) {
      if (end_ - base_ <= 64) return end_;
      seek(base_ + 64);
    }
    const char* stop = base_ + std::countr_zero(bits_);
    bits_ &= bits_ - 1;
    return stop;
  }

  uint64_t scan() const {
    uint64_t bits = 0;
#ifdef __SSE2__
    if (end_ - base_ >= 64) {
      for (int i = 0; i < 64; i += 16) {
        const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(base_ + i));
        const auto is = [&](char c) { return _mm_cmpeq_epi8(bytes, _mm_set1_epi8(c)); };
        bits |= uint64_t(_mm_movemask_epi8(is(separator_) | is('\n') | is('\r'))) << i;
      }
      return bits;
    }
#endif
    for (ptrdiff_t i = 0; i < std::min<ptrdiff_t>(end_ - base_, 64); ++i) {
      bits |= uint64_t(base_[i] == separator_ || base_[i] == '\n' || base_[i] == '\r') << i;
    }
    return bits;
  }

  const char* end_;
  char separator_;  // Its first byte.
  std::string_view whole_;
  const char* base_ = nullptr;
  uint64_t bits_ = 0;
};

// How a quote is written between quotes: as "" (RFC 4180), or as \" (Spark, MySQL).
enum class Escape { kNone, kDoubled, kBackslash };

class Scanner {
 public:
  struct Record {
    const char* stop;  // At its line end. Null if a quote is not closed.
    size_t fields = 0;
    bool blank = true;
    bool has_quotes = false;
    bool stray_quote = false;      // A quotation ends before its field does.
    bool backslash_quote = false;  // A quotation holds or ends in \".
    bool ran_out = false;          // The quote that is not closed might be by text to come.
  };

  Scanner(std::string_view text, const CsvDialect& dialect)
      : end_(text.data() + text.size()),
        separator_(dialect.separator[0]),
        separator_size_(dialect.separator.size()),
        fields_(dialect.fields),
        backslashes_(dialect.backslashes),
        stops_(end_, dialect.separator) {
    for (const char c : {' ', '\t'}) pads_[c] = c != separator_;
    special_ = pads_;
    special_['"'] = true;
    special_['\\'] = backslashes_;
  }

  // Calls field(index, begin, end, escape) for each field of the record at `at`. It may start
  // again from the first field: a record is read with backslashes where only that makes sense.
  template <class Field>
  Record read(const char* at, Field&& field) {
    Record plain = read_as<Escape::kDoubled>(at, field);
    if (!plain.backslash_quote || !backslashes_) [[likely]] {
      return plain;
    }
    const Record escaped = read_as<Escape::kBackslash>(at, [](auto...) {});
    if (sense(at, escaped) > sense(at, plain)) return read_as<Escape::kBackslash>(at, field);
    plain.ran_out |= escaped.ran_out && plain.stray_quote;
    return plain;
  }

 private:
  using Table = std::array<bool, 256>;
  static bool is(const Table& table, char c) { return table[static_cast<uint8_t>(c)]; }

  // 0 for a flawed record, 1 for a sound one of several lines, and 2 for one of a single line.
  int sense(const char* at, const Record& record) const {
    if (!record.stop || record.stray_quote || record.fields != fields_) return 0;
    return end_of_line(at, record.stop) == record.stop ? 2 : 1;
  }

  template <Escape kEscape, class Field>
  Record read_as(const char* at, Field&& field) {
    Record record{};
    Stops stops = stops_;
    stops.seek(at);
    for (size_t filled = 0;; ++record.fields) {
      const char *stop = stops.next(), *last = stop;
      Escape escape = Escape::kNone;
      if (at == end_ || is(special_, *at) | is(pads_, *(stop - (stop > at)))) [[unlikely]] {
        while (at < stop && is(pads_, *at)) ++at;
        const bool quoted = at < stop && *at == '"';
        if (quoted) {
          record.has_quotes = true;
          if (!unquote<kEscape>(at, last, stop, escape, record)) return record;
          stops.seek(stops.past(stop));
        }
        while (at < last && is_blank(*at)) ++at;
        while (at < last && is_blank(last[-1])) --last;
        if (backslashes_ && !quoted && std::string_view(at, last) == "\\N") {
          last = at;
          filled = 1;
        }
      }
      filled |= last - at;
      field(record.fields, at, last, escape);
      if (stop == end_ || *stop != separator_) {
        record.stop = stop;
        record.fields += 1;
        record.blank = !filled && !record.has_quotes;
        return record;
      }
      at = stop + separator_size_;
    }
  }

  // Narrows [at, last) to what the quotes hold, and moves `stop` past them. A quotation that only
  // begins its field, as in `"Weird Al" Yankovic`, is left as it is.
  template <Escape kEscape>
  bool unquote(const char*& at, const char*& last, const char*& stop, Escape& escape,
               Record& record) {
    const char* close = at;
    bool escapes = kEscape == Escape::kBackslash;
    while (true) {
      close = static_cast<const char*>(std::memchr(close + 1, '"', end_ - close - 1));
      if ((record.ran_out = !close)) return false;
      record.backslash_quote |= close[-1] == '\\';
      if constexpr (kEscape == Escape::kBackslash) {
        const char* run = close;
        while (run[-1] == '\\') --run;  // The opening quote ends it.
        if ((close - run) % 2 == 0) break;
      } else {
        if (close + 1 == end_ || close[1] != '"') break;
        escapes = true;
        ++close;
      }
    }
    const char* after = close + 1;
    while (after < end_ && is(pads_, *after)) ++after;
    if (!stops_.is_stop(after)) {
      record.stray_quote = true;
      return end_of_line(at, close) == close;
    }
    ++at;
    last = close;
    stop = after;
    if (escapes) escape = kEscape;
    return true;
  }

  const char* end_;
  char separator_;
  size_t separator_size_, fields_;
  bool backslashes_;
  Stops stops_;
  Table pads_{}, special_{};
};

std::string unescaped(std::string_view text, Escape escape) {
  const char mark = escape == Escape::kDoubled ? '"' : '\\';
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    i += text[i] == mark && i + 1 < text.size() && (text[i + 1] == mark || text[i + 1] == '"');
    plain += text[i];
  }
  return plain;
}

bool repeats_header(std::string_view line, std::string_view header) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
  return line == header;
}

}  // namespace

size_t whole_csv(std::string_view text, const CsvDialect& dialect) {
  text = text.substr(0, end_of_last_line(text));
  if (text.find('"') == text.npos) return text.size();
  Scanner scanner(text, dialect);
  const char *at = text.data(), *end = at + text.size();
  while (at < end) {
    const auto record = scanner.read(at, [](auto...) {});
    if (record.ran_out) break;
    at = past_line_end(record.stop ? record.stop : end_of_line(at, end), end);
  }
  return at - text.data();
}

Records split_csv(std::string_view block, const CsvDialect& dialect,
                  const std::vector<size_t>& wanted) {
  const size_t fields = dialect.fields;
  std::vector<size_t> columns(fields + 1, wanted.size());  // Unwanted fields go to the spare cell.
  for (size_t i = 0; i < wanted.size(); ++i) columns[wanted[i]] = i;
  RecordBuilder builder(block, wanted.size());
  Scanner scanner(block, dialect);
  const char* end = block.data() + block.size();
  size_t line = 0;
  for (const char* at = block.data(); at < end;) {
    RecordBuilder::Span* row = builder.next_row();
    const auto record = scanner.read(at, [&](size_t i, const char* a, const char* b, Escape how) {
      row[columns[std::min(i, fields)]] =
          how == Escape::kNone ? builder.span(a, b) : builder.rewritten(unescaped({a, b}, how));
    });
    const std::string_view text(at, record.stop ? record.stop : end_of_line(at, end));
    if (!record.stop) {
      builder.refuse(line, Flaw::kOpenQuote, 0, text);
    } else if (record.blank || (fields > 1 && repeats_header(text, dialect.header))) {
    } else if (record.fields != fields) {
      builder.refuse(line, Flaw::kFieldCount, record.fields, text);
    } else {
      builder.keep_row(line);
    }
    line += 1 + (record.has_quotes ? count_lines(text) : 0);
    at = past_line_end(at + text.size(), end);
  }
  return builder.finish();
}

}  // namespace longtail::features
