"""Training beyond one process. docs/distributed.md explains it."""

from longtail.distributed.queue import WorkQueue
from longtail.distributed.sharding import barrier, shard

__all__ = ["WorkQueue", "barrier", "shard"]
