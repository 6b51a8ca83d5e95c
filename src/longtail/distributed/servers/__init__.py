"""Parameter servers: each holds a shard of every table, and applies updates as they come.

Only `cluster.py` knows that the processes are Ray's.
"""
