#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <utility>

#include "features/cell.h"
#include "features/escapes.h"
#include "features/records.h"
#include "features/values.h"

namespace longtail::features {
namespace {

constexpr int kMaxDepth = 64;
constexpr size_t kMaxKeys = 100'000;
constexpr size_t kUnwanted = SIZE_MAX;

bool is_space(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

// Checks an object, and notes where the wanted values are. On failure, `at` is at the fault.
class Parser {
 public:
  Parser(RecordBuilder& builder, std::vector<std::string>& keys, bool discover, bool commas)
      : builder_(builder), keys_(keys), discover_(discover), commas_(commas) {
    for (size_t i = 0; i < keys.size(); ++i) columns_.emplace(keys[i], i);
  }

  bool read_row(RecordBuilder::Span* row, uint8_t* nested) {
    row_ = row;
    nested_ = nested;
    path_.clear();
    position_ = 0;
    return at < end && *at == '{' && object(0, true);
  }

  const char *at = nullptr, *end = nullptr;

 private:
  bool take(char c) {
    while (at < end && is_space(*at)) ++at;
    return at < end && *at == c && ++at;
  }
  bool sees(char c) { return take(c) && at--; }

  // Inside an array, keys name no column.
  bool object(int depth, bool named) {
    const size_t prefix = path_.size();
    ++at;
    while (!take('}')) {
      std::string_view key;
      if (!sees('"') || !string(key)) return false;
      path_.resize(prefix);
      path_ += key;
      if (!take(':') || !value(depth, named)) return false;
      if (!take(',') && !sees('}')) return false;
    }
    return true;
  }

  bool array(int depth) {
    ++at;
    while (!take(']')) {
      if (!value(depth, false) || (!take(',') && !sees(']'))) return false;
    }
    return true;
  }

  bool value(int depth, bool named) {
    const bool is_object = sees('{');
    if (at == end || depth >= kMaxDepth) return false;
    const char* begin = at;
    const size_t column = named ? find_column(!is_object) : kUnwanted;
    const bool nested = is_object || *at == '[';
    std::string_view text;
    if (is_object) path_ += '.';
    const bool valid = is_object    ? object(depth + 1, named)
                       : nested     ? array(depth + 1)
                       : *at == '"' ? string(text)
                                    : bare(text);
    if (!valid || column == kUnwanted) return valid;
    if (nested) text = {begin, at};
    row_[column] = text.data() == unquoted_.data() ? builder_.rewritten(text)
                                                   : builder_.span(text.begin(), text.end());
    nested_[column] = nested;
    return true;
  }

  bool string(std::string_view& text) {
    const char* close = at + 1;
    while (close < end && *close != '"' && *close != '\\') ++close;
    if (close < end && *close == '"') {
      text = {at + 1, close};
      at = close + 1;
      return true;
    }
    unquoted_.clear();
    const char* after = unquote(at, end, unquoted_);
    if (after) at = after;
    text = unquoted_;
    return after;
  }

  // A number or a word. Python writes NaN and Infinity, though JSON has neither.
  bool bare(std::string_view& text) {
    const char* stop = at;
    while (stop < end && *stop != ',' && *stop != '}' && *stop != ']' && !is_space(*stop)) ++stop;
    text = {at, stop};
    const auto in_number = [](char c) { return is_digit(c) || (c && std::strchr("-+.eE", c)); };
    if (text == "null" || text == "NaN") {
      text = {at, at};
    } else if (!(stop > at && is_digit(stop[-1]) && std::ranges::all_of(text, in_number)) &&
               text != "true" && text != "false" && text != "Infinity" && text != "-Infinity") {
      return false;
    }
    at = stop;
    // Among decimal commas 1.234 would be over a thousand, and 1.2340 cannot.
    if (commas_ && could_group(text.substr(text.starts_with('-')), '.')) {
      text = unquoted_.assign(text) += '0';
    }
    return true;
  }

  // Objects tend to list the same keys in the same order, so the last one's are tried first.
  size_t find_column(bool is_leaf) {
    if (discover_) {
      const bool room = is_leaf && keys_.size() < kMaxKeys;
      if (room && columns_.try_emplace(path_, 0).second) keys_.push_back(path_);
      return kUnwanted;
    }
    if (position_ < recent_.size() && recent_[position_].first == path_) {
      return recent_[position_++].second;
    }
    const auto found = columns_.find(path_);
    const size_t column = found == columns_.end() ? kUnwanted : found->second;
    if (position_ == recent_.size()) recent_.emplace_back();
    recent_[position_].first = path_;
    return recent_[position_++].second = column;
  }

  RecordBuilder& builder_;
  std::vector<std::string>& keys_;
  bool discover_, commas_;
  std::unordered_map<std::string, size_t> columns_;
  std::vector<std::pair<std::string, size_t>> recent_;
  size_t position_ = 0;
  std::string path_, unquoted_;
  RecordBuilder::Span* row_ = nullptr;
  uint8_t* nested_ = nullptr;
};

// What may stand between objects: the file may be one array of them, and may have comments.
const char* skip_filler(const char* at, const char* end, bool one_a_line) {
  while (at < end) {
    const std::string_view rest(at, end);
    if (rest.starts_with("//")) {
      at = end_of_line(at, end);
    } else if (rest.starts_with("\xef\xbb\xbf")) {
      at += 3;
    } else if (is_space(*at) || *at == ',' || (!one_a_line && (*at == '[' || *at == ']'))) {
      ++at;
    } else {
      break;
    }
  }
  return at;
}

const char* next_line_feed(const char* at, const char* end) {
  const void* found = std::memchr(at, '\n', end - at);
  return found ? static_cast<const char*>(found) : end_of_line(at, end);
}

}  // namespace

size_t whole_json(std::string_view text) {
  size_t whole = 0, depth = 0;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') {
      while (++i < text.size() && text[i] != '"' && text[i] != '\n') i += text[i] == '\\';
    } else if (text[i] == '{') {
      ++depth;
    } else if (text[i] == '}' && depth > 0 && --depth == 0) {
      whole = i + 1;
    }
  }
  return whole;
}

Records split_json(std::string_view block, bool one_a_line, std::vector<std::string>& keys,
                   bool discover, bool commas) {
  const size_t columns = discover ? 0 : keys.size();
  RecordBuilder builder(block, columns);
  Parser parser(builder, keys, discover, commas);
  std::vector<uint8_t> nested(columns);
  const char *counted = block.data(), *end = counted + block.size(), *line_end = counted;
  size_t line = 0;
  for (const char* at = counted; (at = skip_filler(at, end, one_a_line)) < end;) {
    line += count_lines({std::exchange(counted, at), at});
    if (line_end <= at) line_end = next_line_feed(at, end);
    RecordBuilder::Span* row = builder.next_row();
    std::fill_n(row, columns, RecordBuilder::Span{});
    std::ranges::fill(nested, 0);
    parser.at = at;
    parser.end = one_a_line ? line_end : end;
    if (!parser.read_row(row, nested.data())) {
      const char* stop = end_of_line(parser.at, end);
      const size_t fault_line = line + count_lines({at, parser.at});
      builder.refuse(fault_line, Flaw::kNotJson, 0, {parser.at, stop});
      at = stop;
      continue;
    }
    if (!discover && builder.keep_row(line)) {
      for (const uint8_t flag : nested) builder.records.nested.push_back(flag);
    }
    at = parser.at;
  }
  return builder.finish();
}

}  // namespace longtail::features
