"""torch modules over tables."""

from longtail.nn.collection import EmbeddingBagCollection
from longtail.nn.embedding import Embedding, EmbeddingBag

__all__ = ["Embedding", "EmbeddingBag", "EmbeddingBagCollection"]
