// Compiled once for each instruction set, as kernels/variant.cpp is, but with fused multiply-adds.
#include "kernels/dense/attention.h"
#include "kernels/dense/byte_product.h"
#include "kernels/dense/elementwise.h"
#include "kernels/dense/fields.h"
#include "kernels/dense/halved_product.h"
#include "kernels/dense/interactions.h"
#include "kernels/dense/norm.h"
#include "kernels/dense/product.h"
#include "kernels/dense/repeats.h"
#include "kernels/dense/twister.h"
#include "kernels/tabulated.h"

namespace longtail::dense {

extern constinit const Kernels LONGTAIL_TABLE = {
    .product = {kPanel, 1, pack, multiply},
    .halved_product = kHalvedProduct,
    .byte_product = kByteProduct,
    .apply = apply,
    .load = load,
    .store = store,
    .row_sums = row_sums,
    .moments = moments,
    .normalize = normalize,
    .norm_sums = norm_sums,
    .norm_backward = norm_backward,
    .small_multiply = small_multiply,
    .transpose = transpose,
    .add_picks = add_picks,
    .lay_out_picks = lay_out_picks,
    .picked_fm = picked_fm,
    .picked_fm_backward = picked_fm_backward,
    .sum_rows = sum_rows,
    .sum_vectors = sum_vectors,
    .distinct_vectors = distinct_vectors,
    .pair_dots = pair_dots,
    .pair_dots_backward = pair_dots_backward,
    .fm = fm,
    .fm_backward = fm_backward,
    .attend = attend,
    .attend_backward = attend_backward,
    .twist = twist,
    .tabulated = tabulated::kKernels,
};

}  // namespace longtail::dense
