// Chooses among the compiled variants of the kernels.
#pragma once

#include <string>
#include <vector>

#include "kernels/kernels.h"

namespace longtail {

std::vector<std::string> available_isas();  // Those that this CPU can run, the best first.
std::string current_isa();
bool select_isa(const std::string& name);  // False if it is not available.

const Kernels& kernels();
const Rule* find_rule(const std::string& name);  // Null if there is none.

}  // namespace longtail
