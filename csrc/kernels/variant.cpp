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
#include "kernels/scores.h"
#include "kernels/segments.h"
#include "kernels/update.h"

namespace longtail {

namespace dense {
extern const Kernels LONGTAIL_TABLE;
}

constexpr Rule kRules[] = {kSgd,  kAdagrad, kRowwiseAdagrad, kAdagradDecay,
                           kAdam, kAdamW,   kRmsprop,        kFtrl};

extern constinit const Kernels LONGTAIL_TABLE = {
    .pool = pool,
    .scatter = scatter,
    .update = update,
    .shrink = shrink,
    .decode = decode,
    .encode = encode,
    .initialise = initialise,
    .dot = dot,
    .score_floats = score_floats,
    .score_bytes = score_bytes,
    .max_abs = max_abs,
    .rules = kRules,
    .rule_count = sizeof kRules / sizeof(Rule),
    .dense = &dense::LONGTAIL_TABLE,
};

}  // namespace longtail
