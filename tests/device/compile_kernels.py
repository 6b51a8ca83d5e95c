"""Compiles every kernel for sm_90, which needs no GPU, and prints what each one's PTX has."""

import itertools
import json
import re
import sys

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from longtail._core.device import RULES
from longtail.device import launch
from longtail.device.kernels import backward, forward, step

TYPES = {"arena": "*i32", "jobs": "*i32", "winners": "*i32", "skip": "i32", "width": "i64"}
TYPES |= {"alarm": "*i64", "number": "i64"}


def variants(name, kernel):
    if name in ("update", "shrink"):
        rules = [rule for rule in RULES if name == "update" or rule != "ftrl"]
        return [{"NUMBER": RULES.index(rule), "RULE": rule} for rule in rules]
    flags = [one for one in ("COPIED", "MERGES", "SUMMED", "MAX") if one in kernel.arg_names]
    choices = itertools.product([False, True], repeat=len(flags))
    every = [dict(zip(flags, choice, strict=True)) for choice in choices]
    return [one for one in every if not (one.get("SUMMED") and one.get("MAX"))]


def compiled(name, every):
    kernel = next(vars(one)[name] for one in (forward, backward, step) if name in vars(one))
    for flags in variants(name, kernel)[:: 1 if every else 99]:
        constants = flags | launch.TILES[name]
        types = {
            a: "constexpr" if a in constants else TYPES.get(a, "*fp32") for a in kernel.arg_names
        }
        source, target = ASTSource(kernel, types, constants), GPUTarget("cuda", 90, 32)
        code = triton.compile(source, target, launch.OPTIONS).asm
        inexact = re.findall(
            r"\b(?:fma|atom|\w+\.approx|div\.full|[\w.]+\.ftz)\.[\w.]+", code["ptx"]
        )
        yield {
            "kernel": name,
            **flags,
            "bytes": len(code["cubin"]),
            "inexact": sorted(set(inexact)),
        }


if __name__ == "__main__":
    for name in launch.TILES:
        for report in compiled(name, every="--every" in sys.argv):
            print(json.dumps(report), flush=True)
