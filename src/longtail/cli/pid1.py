"""Importing this lets SIGTERM end a container's first process, as it ends any other.

Linux drops a signal to process 1 unless that has a handler for it.
"""

import os
import signal

if os.getpid() == 1 and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
    signal.signal(signal.SIGTERM, lambda number, _: os._exit(128 + number))
