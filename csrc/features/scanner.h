// Steps through strict JSON. After a call that returns false, its place is unspecified.
#pragma once

#include <deque>
#include <string>
#include <string_view>

#include "features/cell.h"

namespace longtail::features {

class Scanner {
 public:
  // Text that has escapes is rewritten into `unescaped`. Other text stays where it is.
  Scanner(std::string_view json, std::deque<std::string>& unescaped)
      : at_(json.data()), end_(at_ + json.size()), unescaped_(unescaped) {}

  const char* at() const { return at_; }

  // Whether `c` comes next, after any space. Unlike the other calls, these two may fail harmlessly.
  bool sees(char c) {
    while (at_ < end_ && (*at_ == ' ' || *at_ == '\n' || *at_ == '\t' || *at_ == '\r')) ++at_;
    return at_ < end_ && *at_ == c;
  }
  bool take(char c) { return sees(c) && ++at_; }

  // `item()` reads each item, and says whether it could.
  template <class Item>
  bool array(const Item& item) {
    return series('[', ']', item);
  }
  // `value(key)` reads each value, and says whether it could.
  template <class Value>
  bool object(const Value& value) {
    return series('{', '}', [&] {
      std::string_view key;
      return text(key) && take(':') && value(key);
    });
  }

  bool text(std::string_view& out);
  // Text, a finite number, true, false, null, or Python's NaN. An integer's cell keeps its digits.
  bool scalar(Cell& out);
  // Passes over any value without checking it.
  bool skip();

 private:
  template <class Item>
  bool series(char open, char close, const Item& item) {
    if (!take(open)) return false;
    if (take(close)) return true;
    do {
      if (!item()) return false;
    } while (take(','));
    return take(close);
  }
  bool rarer_text(std::string_view& out);
  bool number(Cell& out);
  bool word(std::string_view wanted);

  const char *at_, *end_;
  std::deque<std::string>& unescaped_;
};

}  // namespace longtail::features
