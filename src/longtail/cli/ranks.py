"""Under torchrun, a command speaks with one voice."""

import os
import time

_SECONDS = 3.0


def is_follower() -> bool:
    return "MASTER_ADDR" in os.environ and os.environ.get("RANK", "0") != "0"


def let_the_leader_speak() -> None:
    """A mistake that all ranks share ends rank 0 meanwhile, and torchrun then ends the others."""
    if is_follower():
        time.sleep(_SECONDS)
