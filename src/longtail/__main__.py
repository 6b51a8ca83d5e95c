"""`python -m longtail` is the `longtail` command."""

import os
import sys

if __name__ == "__main__":
    # Python puts the working directory first, where a run's `torch.py` would pass for torch.
    folder = here = os.getcwd()
    while not (in_run := os.path.exists(f"{folder}/config.toml")) and folder != "/":
        folder = os.path.dirname(folder)
    if in_run and sys.path[0] == here:
        del sys.path[0]

    from longtail.cli import main

    main()
