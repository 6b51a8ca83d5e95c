"""What each feature was like in training: counts and quantiles, with no row and no id."""

from typing import Annotated, TypeAlias

from pydantic import Field

from longtail.data.histograms import Histogram
from longtail.data.settings import Settings

_Share = Annotated[float, Field(ge=0, le=1)]


class Summary(Settings):
    """Of one feature.

    Attributes:
        histograms: one for each of its measures.
        common: the share of its ids that are common in the data.
        lasting: the share of later ids that a model of this data should know.
    """

    histograms: tuple[Histogram, ...] = Field(min_length=1)
    common: _Share = 0
    lasting: _Share = 0

    @property
    def missing(self) -> float:
        """The share of rows that lack it."""
        absent = self.histograms[0].absent or 0
        return absent / max(absent + sum(self.histograms[0].counts), 1)


Summaries: TypeAlias = dict[str, Summary]
