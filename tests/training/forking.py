"""Real `longtail` processes that start at once, forked from one that has only imported."""

import multiprocessing
import os
import resource
import signal
import sys
import time

from longtail import cli
from longtail.training.saves import Saves

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["pytest", "pandas", "torch._dynamo", "longtail.cli", "longtail.training.trainer"]
)


def start(arguments, log, prepare=None):
    """Runs the command line, with its stdout and stderr in the file `log`."""
    log.write_text("")
    process = _FORKS.Process(target=_main, args=([*map(str, arguments)], log, prepare), daemon=True)
    process.start()
    return process


def stall_saves():
    """Makes each save take a minute, as a very large model's would."""
    Saves.save = lambda *_: time.sleep(60)


def limit_file_size():
    """Makes the system refuse to write a checkpoint, as on a full disk."""
    save = Saves.save

    def limit_and_save(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        save(*arguments)

    Saves.save = limit_and_save


def _main(arguments, log, prepare):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a terminal's foreground.
    if prepare:
        prepare()
    sys.argv = ["longtail", *arguments]
    cli.main()
