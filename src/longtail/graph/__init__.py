"""`lt.compile`: a module's forward and backward, captured, fused, and run in planned memory."""

from longtail.graph.compiled import Compiled, compile

__all__ = ["Compiled", "compile"]
