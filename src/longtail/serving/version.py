"""One version of a bundle, loaded: rows and dense sessions that never change."""

from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longtail import _core
from longtail.bundle.directory import BundleManifest
from longtail.bundle.layout import NetworkSpec
from longtail.data.batch import Batch
from longtail.data.context import events
from longtail.data.context.completion import Stores
from longtail.data.context.spec import HISTORY
from longtail.errors import InvalidValueError
from longtail.serving.columns import PartlyGiven
from longtail.serving.feeding import Columns, Tensors
from longtail.serving.retrieval.ranker import Ranker
from longtail.serving.retrieval.retriever import NO_RETRIEVER, Retriever
from longtail.serving.retrieval.shelf import Shelf
from longtail.serving.routes import Route, Routes, check_keys
from longtail.serving.sessions import AnySession
from longtail.serving.stores.base import View

_ROWS_AT_ONCE = 1024


class Job(NamedTuple):
    """A request after its lookups. A tensor has `rows` rows, or one that they all share."""

    route: Route
    rows: int
    tensors: Tensors


class RequestScorer:
    """Scores requests with rows and dense sessions, from any number of threads at once."""

    def __init__(self, routes: Routes, view: View, sessions: Sequence[AnySession]) -> None:
        self.routes, self.layout, self.view, self._sessions = routes, routes.layout, view, sessions
        pages = [partial(view.pages, number) for number in self.layout.record_tables]
        joins = len(self.layout.context.joins)
        pasts = [*map(events.stored, pages[joins : joins + 1])]
        self.stores = Stores(pages[:joins], pasts, routes.keys, *pages[joins + 1 :])

    def score(self, columns: Columns, outputs: Sequence[str] = ()) -> Tensors:
        job = self.prepare(columns, outputs)
        self.run([job])
        return self.results(job)

    def score_encoded(self, batch: Batch, route: Route) -> Tensors:
        """Scores any number of rows that were encoded with the route's features."""
        parts = []
        for some in batch.split(_ROWS_AT_ONCE):
            job = Job(route, len(some), route.feed([some], None, self.view, None, None))
            self.run([job])
            parts.append(self.results(job))
        parts = parts or [self.results(Job(route, 0, {}))]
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
        routes, wanted = self.routes, tuple(outputs) or self.routes.defaults
        if carried := routes.optional and routes.optional.intersection(_names(columns)):
            stored = carried.intersection(self.layout.context.columns)
            partly = frozenset(name for name in stored if isinstance(columns[name], PartlyGiven))
            route = routes.to(wanted, carried, partly)
        else:
            route = routes.to(wanted)
        rows, shared = route.sizes(columns)
        if not rows:
            return Job(route, 0, {})
        if max_positions and route.multiplying:
            check_keys(route.multiplying, columns, rows, max_positions)
        stores = self.stores if count else self.stores._replace(counts=None)
        batches, counters = (
            route.encode(columns, shared, stores),
            routes.counters if count else None,
        )
        return Job(route, rows, route.feed(batches, shared, self.view, counters, max_positions))

    def run(self, jobs: Sequence[Job]) -> None:
        """Runs each network once for all the jobs that need it, and adds its outputs to theirs."""
        for number, network in enumerate(self.layout.networks):
            needing = [job.tensors for job in jobs if job.rows and number in job.route.networks]
            if len(needing) == 1:
                outputs = self._sessions[number].run(_inputs(network, needing[0]))
                needing[0].update(zip(network.gives, outputs, strict=True))
            elif needing:
                _run_together(self._sessions[number], network, needing)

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
        sessions: Sequence[AnySession],
        shelf: Shelf | None = None,
    ) -> None:
        super().__init__(routes, view, sessions)
        self.manifest, self.number, self.shelf = manifest, manifest.version, shelf

    @cached_property
    def retriever(self) -> Retriever:
        layout, session = self.layout, self._sessions[0]
        if self.shelf is None:
            raise InvalidValueError(NO_RETRIEVER)
        length = getattr(layout.spec.features[HISTORY], "max_length")  # noqa: B009
        ranker = Ranker(self.shelf, lambda i, n: session.run({"items": i, "lengths": n})[0], length)
        return Retriever(ranker, layout.spec, layout.context, self.stores)


def _names(columns: Columns) -> Iterable[str]:
    return getattr(columns, "column_names", columns)


def _inputs(network: NetworkSpec, tensors: Tensors) -> Tensors:
    inputs = {name: tensors[name] for name in network.tensors}
    if network.takes:
        rows = max(len(tensors[name]) for name in (*inputs, *network.takes))
        inputs |= {name: _repeated(tensors[name], rows) for name in network.takes}
    return inputs


def _run_together(session: AnySession, network: NetworkSpec, jobs: Sequence[Tensors]) -> None:
    inputs = [_inputs(network, tensors) for tensors in jobs]
    outputs = session.run({name: _joined([one[name] for one in inputs]) for name in inputs[0]})
    end = 0
    for tensors, given in zip(jobs, inputs, strict=True):
        start, end = end, end + len(next(iter(given.values())))
        tensors.update(zip(network.gives, [output[start:end] for output in outputs], strict=True))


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
