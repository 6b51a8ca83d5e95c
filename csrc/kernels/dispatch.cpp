#include "kernels/dispatch.h"

#include <atomic>

namespace longtail {

extern const Kernels kernels_baseline, kernels_avx2, kernels_avx512, kernels_lanes16;

namespace {

struct Variant {
  const char* name;
  const Kernels* kernels;
};

std::vector<Variant> detect_variants() {
  std::vector<Variant> found;
#ifdef LONGTAIL_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
    found.push_back({"avx512", &kernels_avx512});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    found.push_back({"avx2", &kernels_avx2});
#endif
#ifdef __aarch64__
  found.push_back({"neon", &kernels_baseline});  // Every 64-bit ARM has it.
#endif
  found.push_back({"baseline", &kernels_baseline});
#ifdef LONGTAIL_HAS_LANES16
  found.push_back({"lanes16", &kernels_lanes16});
#endif
  return found;
}

const std::vector<Variant>& variants = *new std::vector(detect_variants());
std::atomic<const Variant*> current = &variants.front();

}  // namespace

std::vector<std::string> available_isas() {
  std::vector<std::string> names;
  for (const Variant& variant : variants) names.emplace_back(variant.name);
  return names;
}

std::string current_isa() { return current.load()->name; }

bool select_isa(const std::string& name) {
  for (const Variant& variant : variants) {
    if (name != variant.name) continue;
    current = &variant;
    return true;
  }
  return false;
}

const Kernels& kernels() { return *current.load(std::memory_order_relaxed)->kernels; }

const Rule* find_rule(const std::string& name) {
  const Kernels& all = kernels();
  for (size_t i = 0; i < all.rule_count; ++i) {
    if (name == all.rules[i].name) return &all.rules[i];
  }
  return nullptr;
}

}  // namespace longtail
