"""Each update rule for one row, in float64.

A rule takes the row, its summed gradient, its state (a dict that starts empty), the step's number
from 1 and the settings. It returns the new row, and its learning rate for `shrink`.
"""

import numpy as np


def sgd(w, g, state, t, *, lr):
    return w - lr * g, lr


def adagrad(w, g, state, t, *, lr, initial_accumulator_value, eps, rowwise=False):
    state["a"] = state.get("a", initial_accumulator_value) + (np.mean(g**2) if rowwise else g**2)
    rate = lr / (np.sqrt(state["a"]) + eps)
    return w - rate * g, rate


def rowwise_adagrad(*args, **settings):
    return adagrad(*args, **settings, rowwise=True)


def adagrad_decay(
    w, g, state, t, *, lr, initial_accumulator_value, accumulator_decay_step, accumulator_decay_rate
):
    floor = initial_accumulator_value
    if t // accumulator_decay_step > state.setdefault("decays", 0):
        state["decays"] += 1
        state["a"] = np.maximum(accumulator_decay_rate * state.get("a", floor), floor)
    return adagrad(w, g, state, t, lr=lr, initial_accumulator_value=floor, eps=0)


def adam(w, g, state, t, *, lr, betas, eps, rmsprop=False):
    state["v"] = v = betas[1] * state.get("v", 0) + (1 - betas[1]) * g**2
    if rmsprop:
        state["m"] = betas[0] * state.get("m", 0) + lr * g / np.sqrt(v + eps)
        return w - state["m"], lr / np.sqrt(v + eps)
    state["m"] = betas[0] * state.get("m", 0) + (1 - betas[0]) * g
    rate = lr * np.sqrt(1 - betas[1] ** t) / (1 - betas[0] ** t) / (np.sqrt(v) + eps)
    return w - rate * state["m"], rate


def ftrl(w, g, state, t, *, lr, l1, l2, initial_accumulator_value, group_lasso):
    old = state.get("n", initial_accumulator_value)
    state["n"] = n = old + g**2
    start = -w * (np.sqrt(old) / lr + 2 * l2)
    state["z"] = z = state.get("z", start) + g - (np.sqrt(n) - np.sqrt(old)) * w / lr
    size = np.linalg.norm(z) if group_lasso else np.abs(z)
    return -z * np.maximum(0, 1 - l1 / np.maximum(size, 1e-300)) / (np.sqrt(n) / lr + 2 * l2), None
