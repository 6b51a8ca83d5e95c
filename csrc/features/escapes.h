// Quoted strings with backslash escapes, as JSON and Python write them.
#pragma once

#include <string>
#include <string_view>

namespace longtail::features {

// Appends the string whose opening quote is at `at`. Returns the place after its closing quote, or
// null if it has none before `end` or holds a malformed escape. The text never grows.
const char* unquote(const char* at, const char* end, std::string& out);

bool is_utf8(std::string_view text);

}  // namespace longtail::features
