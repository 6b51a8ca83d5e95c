"""Real `longtail` processes that start at once, forked from one that has only imported."""

import functools
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plain.forks import FORKS

from longtail import cli
from longtail.training.loops.checkpoints import CheckpointManager


def start(arguments, log, prepare=None):
    """Runs the command line, with its stdout and stderr in the file `log`."""
    log.write_text("")
    process = FORKS.Process(target=_main, args=([*map(str, arguments)], log, prepare), daemon=True)
    process.start()
    return process


def run(arguments, cwd):
    """As `subprocess.run` of the command line, with its output captured as text."""
    with tempfile.TemporaryDirectory() as folder:
        out, errors = Path(folder, "out"), Path(folder, "errors")
        process = start(arguments, errors, functools.partial(_enter, cwd, out))
        process.join()
        texts = out.read_text(), errors.read_text()
    return subprocess.CompletedProcess(arguments, process.exitcode, *texts)


def _enter(cwd, out):
    os.chdir(cwd)
    with open(out, "w") as file:
        os.dup2(file.fileno(), 1)


def stall_saves():
    """Makes each save take a minute, as a very large model's would."""
    CheckpointManager.save = lambda *_: time.sleep(60)


def limit_file_size():
    """Makes the system refuse to write a checkpoint, as on a full disk."""
    save = CheckpointManager.save

    def limit_and_save(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        save(*arguments)

    CheckpointManager.save = limit_and_save


def _main(arguments, log, prepare):
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # As in a terminal's foreground.
    if prepare:
        prepare()
    sys.argv = ["longtail", *arguments]
    cli.main()
