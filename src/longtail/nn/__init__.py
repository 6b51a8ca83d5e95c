"""torch modules over tables."""

# Users' pickles name these modules, their classes and their attributes, so none may move.

from longtail.nn.adaptive import AdaptiveEmbedding
from longtail.nn.collection import EmbeddingBagCollection
from longtail.nn.dynamic_dim import DynamicDimEmbedding
from longtail.nn.embedding import Embedding, EmbeddingBag
from longtail.nn.multi_hash import MultiHashEmbedding
from longtail.nn.numeric import NumericEmbedding
from longtail.nn.raw import BucketizedEmbedding, DelimitedEmbeddingBag

__all__ = [
    "AdaptiveEmbedding",
    "BucketizedEmbedding",
    "DelimitedEmbeddingBag",
    "DynamicDimEmbedding",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "MultiHashEmbedding",
    "NumericEmbedding",
]
