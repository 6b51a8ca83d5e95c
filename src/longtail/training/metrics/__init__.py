"""Metrics over any number of rows, in bounded memory. They need no torch."""

from longtail.training.metrics.evaluator import Evaluator
from longtail.training.metrics.labels import BinaryMetrics, probabilities
from longtail.training.metrics.results import Evaluation, LabelMetrics

__all__ = [
    "BinaryMetrics",
    "Evaluation",
    "Evaluator",
    "LabelMetrics",
    "probabilities",
]
