"""Runs a function of a test file on real ranks, which fork from a server that has torch loaded."""

import multiprocessing
import os
import runpy
import socket
import traceback
import warnings
from multiprocessing.connection import wait

from plain.forks import FORKS


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(size, function, *arguments):
    """What `function(rank, size, *arguments)` returns on each rank, or None where it died.

    The ranks have torchrun's variables, and no process group yet.
    """
    port, pipes, processes = free_port(), [], []
    for rank in range(size):
        ours, theirs = FORKS.Pipe(duplex=False)
        place = function.__code__.co_filename, function.__name__
        process = FORKS.Process(target=_run, args=(theirs, place, rank, size, port, arguments))
        process.start()
        theirs.close()
        pipes.append(ours)
        processes.append(process)
    try:
        results = {}
        while len(results) < size:
            ready = wait([pipe for pipe in pipes if pipe not in results], timeout=300)
            assert ready, "a rank hangs"
            for pipe in ready:
                failure, results[pipe] = _received(pipe)
                assert not failure, f"rank {pipes.index(pipe)} failed:\n{failure}"
        return [results[pipe] for pipe in pipes]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _received(pipe):
    try:
        return pipe.recv()
    except EOFError:
        return None, None


def _run(pipe, place, rank, size, port, arguments):
    import torch

    from longtail.errors import LongtailWarning

    torch.set_num_threads(1)
    warnings.simplefilter("error", LongtailWarning)
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
        GLOO_SOCKET_IFNAME="lo",
    )
    try:
        pipe.send((None, runpy.run_path(place[0])[place[1]](rank, size, *arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
    multiprocessing.parent_process().join()  # The others may still need this one's sockets.
