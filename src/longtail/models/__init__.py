"""The parts for writing a dense network. The built-in networks are in `zoo`."""

# Users' pickles name the classes of `base`, `layers` and `schema`, so those must not move.

from longtail.models.base import Network
from longtail.models.layers import Linear, mlp
from longtail.models.schema import Inputs, Schema

__all__ = ["Inputs", "Linear", "Network", "Schema", "mlp"]
