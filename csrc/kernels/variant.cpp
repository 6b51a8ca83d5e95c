// Compiled once for each instruction set. Everything but the one table has internal linkage.
#include "kernels/random.h"
#include "kernels/reduce.h"
#include "kernels/rules/adagrad.h"
#include "kernels/rules/adagrad_decay.h"
#include "kernels/rules/adam.h"
#include "kernels/rules/adamw.h"
#include "kernels/rules/ftrl.h"
#include "kernels/rules/rmsprop.h"
#include "kernels/rules/rowwise_adagrad.h"
#include "kernels/rules/sgd.h"
#include "kernels/segments.h"
#include "kernels/update.h"

#define LONGTAIL_JOIN(a, b) a##b
#define LONGTAIL_KERNELS(variant) LONGTAIL_JOIN(kernels_, variant)

namespace longtail {

constexpr Rule kRules[] = {kSgd,  kAdagrad, kRowwiseAdagrad, kAdagradDecay,
                           kAdam, kAdamW,   kRmsprop,        kFtrl};

extern constinit const Kernels LONGTAIL_KERNELS(LONGTAIL_VARIANT) = {
    .pool = pool,
    .scatter = scatter,
    .update = update,
    .shrink = shrink,
    .decode = decode,
    .encode = encode,
    .initialise = initialise,
    .dot = dot,
    .max_abs = max_abs,
    .rules = kRules,
    .rule_count = sizeof kRules / sizeof(Rule),
};

}  // namespace longtail
