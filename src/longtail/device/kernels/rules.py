# mypy: disable-error-code="no-untyped-def,no-untyped-call,untyped-decorator"
"""The update rules, operation for operation as in csrc/kernels/rules/, which explains them.

`k` holds the step's coefficients, `g` is the gradient and `w` the row. `a` and `b` are the state's
vectors, and `s` its scalar.
"""

import triton
import triton.language as tl


@triton.jit
def across(RULE: tl.constexpr, k, g, w, a, b):
    """What the rules that look at a whole row sum the squares of."""
    if RULE == "ftrl":
        g = b + g - w * (tl.sqrt_rn(a + g * g) * k[0] + k[2])
    return g


@triton.jit
def scalar(RULE: tl.constexpr, k, s, squares, dim):
    """The scalar after this step."""
    if RULE == "rowwise_adagrad":
        s += tl.div_rn(squares, dim.to(tl.float32))
    elif RULE == "adagrad_decay":
        s = tl.where(k[4] > s, s + 1, s)
    return s


@triton.jit
def apply(RULE: tl.constexpr, k, g, w, a, b, s, next_s, squares):
    """The row and the state's vectors after this step."""
    if RULE == "adagrad_decay":
        a = tl.where(k[4] > s, tl.maximum(a * k[3], k[2]), a)
    if RULE == "adamw":
        w -= k[4] * w

    if RULE == "sgd":
        w -= k[0] * g
    elif RULE == "adagrad" or RULE == "adagrad_decay":
        a += g * g
        w -= k[0] * tl.div_rn(g, tl.sqrt_rn(a) + k[1])
    elif RULE == "rowwise_adagrad":
        w -= k[0] * tl.div_rn(g, tl.sqrt_rn(next_s) + k[1])
    elif RULE == "adam" or RULE == "adamw":
        a += (g - a) * k[1]
        b += (g * g - b) * k[2]
        w -= k[0] * tl.div_rn(a, tl.sqrt_rn(b) + k[3])
    elif RULE == "rmsprop":
        b += (g * g - b) * k[2]
        a = k[1] * a + k[0] * tl.div_rn(g, tl.sqrt_rn(b + k[3]))
        w -= a
    else:
        tl.static_assert(RULE == "ftrl")
        z, l1, norm = across(RULE, k, g, w, a, b), k[1], tl.sqrt_rn(squares)
        a += g * g
        if k[4] != 0:
            share = tl.where(norm > l1, tl.div_rn(l1, norm), tl.where(l1 > 0, 1.0, 0.0))
            clamped = tl.where(z > l1, l1, tl.where(z < -l1, l1 * -1, z))  # -0 is 0 in Triton.
            b = tl.where(k[3] != 0, z * share, clamped)
            w = tl.div_rn(b - z, tl.sqrt_rn(a) * k[0] + k[2])
    return w, a, b


@triton.jit
def rate(RULE: tl.constexpr, k, a, b, s):
    """Each element's learning rate as the state stands."""
    if RULE == "sgd":
        divisor = tl.full(a.shape, 1, tl.float32)
    elif RULE == "adagrad" or RULE == "adagrad_decay":
        divisor = tl.sqrt_rn(a) + k[1]
    elif RULE == "rowwise_adagrad":
        divisor = tl.broadcast_to(tl.sqrt_rn(s) + k[1], a.shape)
    elif RULE == "adam" or RULE == "adamw":
        divisor = tl.sqrt_rn(b) + k[3]
    else:
        tl.static_assert(RULE == "rmsprop")
        divisor = tl.sqrt_rn(b + k[3])
    return tl.div_rn(k[0], divisor)
