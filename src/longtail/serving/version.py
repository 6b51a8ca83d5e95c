"""One version of a bundle, loaded: rows and dense networks that never change."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.directory import BundleManifest
from longtail.data.batch import Batch, Floats, Ints
from longtail.data.context import events
from longtail.data.context.catalogue import as_column
from longtail.data.context.completion import Stores
from longtail.data.context.spec import HISTORY
from longtail.errors import InvalidValueError
from longtail.serving.columns import absences
from longtail.serving.dense.networks import Networks
from longtail.serving.dense.program import Run
from longtail.serving.dense.sharing import ITEMS
from longtail.serving.feeding import Columns, Tensors
from longtail.serving.items import ItemCache
from longtail.serving.retrieval.ranker import Ranker
from longtail.serving.retrieval.retriever import NO_RETRIEVER, Retriever
from longtail.serving.retrieval.shelf import Shelf
from longtail.serving.routes import Route, Routes, check_keys
from longtail.serving.scopes import Sharing
from longtail.serving.stores.base import View

_ROWS_AT_ONCE = 1024


class Job(NamedTuple):
    """A request after its lookups. A tensor has `rows` rows, or one that they all share."""

    route: Route
    rows: int
    tensors: Tensors
    sharing: Sharing


class RequestScorer:
    """Scores requests with rows and dense networks, from any number of threads at once."""

    def __init__(self, routes: Routes, view: View, networks: Networks) -> None:
        self.routes, self.layout, self.view, self.networks = routes, routes.layout, view, networks
        self.stores, self.items = stores_of(routes, view), ItemCache(routes.items)

    def score(self, columns: Columns, outputs: Sequence[str] = ()) -> Tensors:
        job = self.prepare(columns, outputs)
        self._run(job)
        return self.results(job)

    def score_encoded(self, batch: Batch, route: Route) -> Tensors:
        """Scores any number of rows that were encoded with the route's features."""
        parts, split = [], route.split(None)
        for some in batch.split(_ROWS_AT_ONCE):
            job = Job(route, len(some), split.feed([some], len(some), self.view), split.sharing)
            self._run(job)
            parts.append(self.results(job))
        parts = parts or [self.results(Job(route, 0, {}, split.sharing))]
        return {name: np.concatenate([part[name] for part in parts]) for name in route.outputs}

    def prepare(
        self,
        columns: Columns,
        outputs: Sequence[str] = (),
        *,
        count: bool = True,
        max_positions: int | None = None,
    ) -> Job:
        """Encodes and looks up, or raises with the column and the value that are wrong."""
        routes, wanted, absent = self.routes, tuple(outputs) or self.routes.defaults, {}
        if carried := routes.optional and routes.optional.intersection(_names(columns)):
            absent = absences(columns, carried.intersection(self.layout.context.columns))
            route = routes.to(wanted, carried, frozenset(absent))
        else:
            route = routes.to(wanted)
        rows, shared = route.sizes(columns)
        if not rows:
            return Job(route, 0, {}, Sharing(route.wanted))
        if max_positions and route.multiplying:
            check_keys(route.multiplying, columns, rows, max_positions)
        stores = self.stores if count else self.stores._replace(counts=None)
        split, counters, view = route.split(shared), routes.counters if count else None, self.view
        tensors = split.feed(
            split.encode(columns, stores, absent), rows, view, counters, max_positions
        )
        if split.items:
            network = self.networks.bound(split.sharing)
            tensors[ITEMS] = split.items.rows(
                columns, split.sharing, network, self.items, view, stores, counters
            )
        return Job(route, rows, tensors, split.sharing)

    def run(self, jobs: Sequence[Job]) -> None:
        """Adds the networks' outputs to each job's tensors. Those that share nothing run as one."""
        alike: dict[Sharing, list[Job]] = {}
        for job in jobs:
            if job.sharing.shared or len(jobs) == 1:
                self._run(job)
            elif job.rows:
                alike.setdefault(job.sharing, []).append(job)
        for sharing, some in alike.items():
            _run_together(self.networks.bound(sharing).request, sharing, [j.tensors for j in some])

    def _run(self, job: Job) -> None:
        if job.rows:
            outputs = self.networks.bound(job.sharing).request(job.tensors)
            job.tensors.update(zip(job.sharing.outputs, outputs, strict=True))

    def results(self, job: Job) -> Tensors:
        """Returns each output as (rows,) or (rows, size) float32."""
        results = {}
        for name, output in job.route.outputs.items():
            if not job.rows:
                results[name] = np.empty((0, output.size) if output.size else 0, np.float32)
                continue
            values = job.tensors[output.tensor]
            if not _core.serving.all_finite(values):
                raise InvalidValueError(
                    f"the output {name!r} is not finite for these inputs; are some far too large?"
                )
            values = values if output.column is None else values[:, output.column]
            results[name] = _repeated(values, job.rows)
        return results

    def warm_up(self, rows: int) -> None:
        """Scores rows of missing values, which also shows that the parts fit together."""
        columns = dict.fromkeys(self.routes.required.columns, [None] * rows)
        self.run([self.prepare(columns, tuple(self.layout.outputs), count=False)])


class Version(RequestScorer):
    """A loaded version. That of a next-item model has a `shelf`."""

    def __init__(
        self,
        manifest: BundleManifest,
        routes: Routes,
        view: View,
        networks: Networks,
        shelf: Shelf | None = None,
    ) -> None:
        super().__init__(routes, view, networks)
        self.manifest, self.number, self.shelf = manifest, manifest.version, shelf

    @cached_property
    def retriever(self) -> Retriever:
        if self.shelf is None:
            raise InvalidValueError(NO_RETRIEVER)
        layout, scorer = self.layout, RequestScorer(self.routes, self.view, self.networks)
        run = self.networks.bound(Sharing(layout.networks[0].gives)).request
        length = getattr(layout.spec.features[HISTORY], "max_length")  # noqa: B009
        ranker = Ranker(self.shelf, partial(_encode_users, scorer, run), length)
        return Retriever(ranker, layout.spec, layout.context, self.stores)


def _encode_users(
    scorer: RequestScorer, run: Run, items: Floats, lengths: Ints, users: Ints
) -> Floats:
    """Runs a next-item model's network, with any features of the users' own."""
    layout, tensors = scorer.layout, dict[str, NDArray[Any]](items=items, lengths=lengths)
    if (history := layout.context.history) and layout.networks[0].tensors.keys() - tensors:
        columns = {history.user: as_column(users), HISTORY: [[]] * len(users)}
        tensors = scorer.prepare(columns, tuple(layout.outputs)).tensors | tensors
    vectors: Floats = run(tensors)[0]
    return vectors


def _names(columns: Columns) -> Iterable[str]:
    return getattr(columns, "column_names", columns)


def stores_of(routes: Routes, view: View) -> Stores:
    """Gives the side tables and histories that are among a view's rows."""
    pages = [partial(view.pages, number) for number in routes.layout.record_tables]
    joins = len(routes.layout.context.joins)
    pasts = [*map(events.stored, pages[joins : joins + 1])]
    return Stores(pages[:joins], pasts, routes.keys, *pages[joins + 1 :])


def _run_together(run: Run, sharing: Sharing, jobs: Sequence[Tensors]) -> None:
    fed = [name for name in jobs[0] if name not in sharing.outputs]
    outputs, end = run({name: _joined([one[name] for one in jobs]) for name in fed}), 0
    for tensors in jobs:
        start, end = end, end + len(tensors[fed[0]])
        tensors.update(zip(sharing.outputs, [output[start:end] for output in outputs], strict=True))


def _joined(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Concatenates arrays, padding sequences to the longest."""
    shape = max(array.shape[1:] for array in arrays)
    if len(shape) < 2 or all(array.shape[1:] == shape for array in arrays):
        return np.concatenate(arrays)
    joined, end = np.zeros((sum(map(len, arrays)), *shape), arrays[0].dtype), 0
    for array in arrays:
        start, end = end, end + len(array)
        joined[start:end, : array.shape[1]] = array
    return joined


def _repeated(values: NDArray[Any], rows: int) -> NDArray[Any]:
    return values if len(values) == rows else np.repeat(values, rows, axis=0)
