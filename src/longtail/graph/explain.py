"""A captured graph, its fusions and its plan, as text."""

from collections.abc import Iterator

from longtail.graph.arena import Pool
from longtail.graph.capture import Capture
from longtail.graph.replay import Replay


def describe(capture: Capture) -> Iterator[str]:
    fused = ", ".join(f"{name} ({count})" for name, count in capture.fused.items())
    yield f"Fusions: {fused or 'none'}"
    for title, program in zip(["Forward", "Backward"], capture.programs, strict=False):
        yield f"{title}:"
        yield from (line.partition("; del ")[0] for line in program.source.splitlines()[1:])
    if capture.pool is None:
        yield "Plan: none, since static_alloc is off"
    else:
        yield from _plan(capture.pool)


def describe_replay(replay: Replay) -> Iterator[str]:
    for title, player in zip(["Forward", "Backward"], replay.players, strict=False):
        yield (
            f"{title}: {player.replays:,} of {player.calls:,} calls replayed; "
            f"CUDA graphs held: {len(player.recordings)}"
        )


def intermediates(pool: Pool) -> int:
    """The bytes that the results in the arena would take if none shared memory."""
    capacities = pool.plan.capacities
    return sum(capacities[b.number] * b.results for b in pool.buffers if not b.escapes)


def _plan(pool: Pool) -> Iterator[str]:
    plan = pool.plan
    yield (
        f"Plan: an arena of {plan.size:,} bytes for {intermediates(pool):,} bytes of "
        f"intermediates, {sum(b.results - 1 for b in pool.buffers)} of them written in place"
    )
    yield f"    {'buffer':>6} {'offset':>12} {'bytes':>12} {'lives':>11}  first result"
    for b in pool.buffers:
        offset = "outside" if b.escapes else f"{plan.offsets[b.number]:,}"
        size, lives = plan.capacities[b.number], f"{b.born}-{b.dies}"
        note = ", saved for backward" if b.saved else ""
        yield f"    {b.number:>6} {offset:>12} {size:>12,} {lives:>11}  _{b.name}{note}"
