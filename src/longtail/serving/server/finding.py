"""`/recommend` and `/similar`: retrieval, and a second model's ranking of what it found."""

import dataclasses
import time
from functools import partial
from typing import Any

import numpy as np
from pydantic_core import to_json

from longtail.errors import InvalidValueError
from longtail.serving.refusals import shown
from longtail.serving.retrieval.retriever import MOST_K, Recommendations
from longtail.serving.server.bodies import field, json_object
from longtail.serving.server.budget import json_cost
from longtail.serving.server.service import Query, Service
from longtail.serving.server.workers import Scores
from longtail.serving.version import Version
from longtail.table import checks
from longtail.wording import suggest

_FEWEST_TO_RANK, _RANKED_FOR_EACH = 100, 3
_OPTIONS = {
    "history": list,
    "exclude": list,
    "candidates": list,
    "where": dict,
    "include_seen": bool,
}
_KEYS = {"recommend": ("user", "k", *_OPTIONS, "rank_with", "shared"), "similar": ("item", "k")}


@dataclasses.dataclass
class FindCall:
    """One request. `kind` is "recommend" or "similar"."""

    service: Service
    kind: str
    since: float

    async def answer(self, model: str, body: bytes) -> bytes:
        scores = await self.service.run(model, partial(self._find, body), json_cost(body))
        self.service.metrics.answered(model, "http", scores, time.perf_counter() - self.since)
        items, values = self._found
        if self._ranker and items:
            ranked = await self.service.score(self._ranker, "", self._rows, 0, "http", self.since)
            first = next(iter(ranked.outputs.values()))
            best = np.argsort(-first, kind="stable")[: self._k]
            items, values = [items[n] for n in best], first[best].tolist()
        return to_json({"items": items, "scores": values, "version": scores.version})

    def _find(self, body: bytes, version: Version) -> Scores:
        request, keys = json_object(body or b"{}"), _KEYS[self.kind]
        for key in request.keys() - keys:
            raise InvalidValueError(f"there is no key {shown(key)}; {suggest(key[:100], keys)}")
        retriever, most = version.retriever, min(self.service.options.max_rows, MOST_K)
        self._k = k = checks.integer("`k`", field(request, "k", int, 10), 1, most)
        self._ranker: str = field(request, "rank_with", str, "")
        self._item, user, shared = (
            retriever.item,
            request.get("user"),
            field(request, "shared", dict, {}),
        )
        if shared and not self._ranker:
            raise InvalidValueError("`shared` is for the model that `rank_with` names; add that")
        if self._ranker:
            self.service.serving(self._ranker, "")
            k = min(max(_RANKED_FOR_EACH * k, _FEWEST_TO_RANK), most)
        options = {key: field(request, key, kind, None) for key, kind in _OPTIONS.items()}
        options = {key: value for key, value in options.items() if value is not None}
        self._shared: dict[str, Any] = shared
        self._known = {retriever.user: user} | {k: v for k, v in options.items() if k == "history"}
        self._found: Recommendations = (
            retriever.similar(request.get("item"), k=k)
            if self.kind == "similar"
            else retriever.recommend(user, k=k, **options)
        )
        return Scores(version.number, len(self._found.items), {})

    def _rows(self, version: Version) -> Query:
        """Makes the ranking model's rows, of the ids that it reads and of `shared`."""
        labels, reads = version.routes.defaults[:1], version.routes.columns
        if self._item not in reads or not version.layout.targets.labels:
            raise InvalidValueError(
                f"`rank_with` needs a model that has a label and reads {self._item!r}"
            )
        one = {key: value for key, value in self._known.items() if key in reads} | self._shared
        columns = {key: [value] for key, value in one.items()} | {self._item: self._found.items}
        return Query(columns, columns, labels, len(self._found.items))
