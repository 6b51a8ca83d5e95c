"""Runs the named benchmarks, or all of them, each in a process of its own."""

import os
import subprocess
import sys

from benchmarks.harness import machine

NAMES = (
    "jobs",
    "joins",
    "lookups",
    "addons",
    "growth",
    "scaling",
    "asynchronous",
    "bounded",
    "candidates",
    "checkpoints",
    "compact",
    "explain",
    "input",
    "operators",
    "publishing",
    "quality",
    "recommending",
    "server",
    "serving",
    "storage",
    "steps",
    "dense",
    "tabulate",
    "ranks",
)


def main() -> None:
    names = sys.argv[1:] or NAMES
    if unknown := set(names) - set(NAMES):
        sys.exit(f"no benchmark is named {unknown.pop()!r}; choose from {', '.join(NAMES)}")
    print(machine(), flush=True)
    failed = []
    for name in names:
        # Huge pages for torch's own memory, which is FBGEMM's fastest setting.
        extra = {"THP_MEM_ALLOC_ENABLE": "1"} if name == "lookups" else {}
        command = [sys.executable, "-m", f"benchmarks.{name}"]
        if subprocess.run(command, env=os.environ | extra).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"These failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
