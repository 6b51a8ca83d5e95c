"""Writes versions of a model that has been cut at its lookups, each checked against the model."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, get_args

import numpy as np
import torch
from torch import nn

from longtail.bundle.directory import BundleManifest, Origin
from longtail.bundle.layout import Layout, NetworkSpec, Precision, Vectors
from longtail.bundle.writer import Writer
from longtail.errors import InvalidValueError
from longtail.exporting.graph import Graph
from longtail.exporting.tables import Tables
from longtail.files import PathLike
from longtail.serving.dense.networks import Networks
from longtail.serving.feeding import Columns, Tensors
from longtail.serving.routes import Routes
from longtail.serving.version import RequestScorer, stores_of
from longtail.table.state import write_locked
from longtail.wording import suggest

_TRACED = (5, 4)  # Rows, and the longest list.
_CHECKED = ((1, 1), (9, 7))
_ALONE = 3  # Of those rows. The second has empty lists.
_TOLERANCE = 2e-4  # Of the largest output, or of 1.
_LIVE_TOLERANCE = 1e-2  # Rounding must never stop a trainer that has been publishing for weeks.


class Cut(ABC):
    """A model as lookups and dense modules.

    Attributes:
        layout: With float32 tables, and perhaps with tensors that a network will not read.
        examples: A user's raw rows, with what the model gave for them.
    """

    model: nn.Module
    tables: Tables
    layout: Layout
    examples: Sequence[tuple[Columns, Tensors]] = ()

    def refresh(self) -> None:  # noqa: B027
        """Brings up to date any tables that are made from the model's."""

    @abstractmethod
    def modules(self) -> Sequence[nn.Module]:
        """Returns a CPU module for each network, from a tuple of inputs to a tuple of outputs."""

    @abstractmethod
    def probe(self, rows: int, longest: int) -> Columns:
        """Makes up raw rows that `eager` can take."""

    @abstractmethod
    def eager(self, columns: Columns) -> Tensors:
        """Computes every output for raw rows, with the torch model as it is."""


class Finished(nn.Module):
    """A network that is not traced, since it has its file already."""

    def __init__(self, inputs: Sequence[str], file: bytes) -> None:
        super().__init__()
        self.inputs, self.file = inputs, file

    def bind(self, _: nn.Module) -> bytes:
        return self.file


class Exporter:
    """Writes a cut model's versions to a bundle. It traces the dense modules as it is made.

    The model's mode and torch's generator stay as they were.
    """

    def __init__(
        self, cut: Cut, path: PathLike, quantize: str | None, dense: str = "float32"
    ) -> None:
        if dense not in (known := get_args(Precision)):
            raise InvalidValueError(
                f"a dense network cannot be {dense!r}; {suggest(str(dense), known)}"
            )
        self._cut, self.writer, self.tables = cut, Writer(path), cut.tables
        shapes = cut.tables.shapes(quantize)
        with evaluating(cut.model):
            self._graphs = list(self._trace())
        networks = tuple(map(_pruned, cut.layout.networks, self._graphs))
        self._routes = Routes(cut.layout.model_copy(update={"networks": networks}))
        self.layout = self._routes.layout.model_copy(update={"tables": shapes, "dense": dense})
        self.probe, self._written = cache(cut.probe), False
        self._checked: Networks | None = None

    def write(self, origin: Origin | None = None, *, follow: bool = False) -> BundleManifest:
        """Adds a version, as of one step boundary. With `follow`, the next one may be a delta."""
        tables, shapes = self.tables, self.layout.tables
        with evaluating(self._cut.model):
            self._cut.refresh()
        with write_locked(tables.sources), evaluating(self._cut.model):
            networks = [g.bind(m) for g, m in zip(self._graphs, self._cut.modules(), strict=True)]
            self._check(networks)
            rows, changes = partial(tables.rows, shapes), tables.changes(shapes)
            manifest = self.writer.write(self.layout, networks, rows, changes, origin)
            self._written = True
            if follow:
                tables.follow()
        return manifest

    def _trace(self) -> Iterator[Graph | Finished]:
        cut = self._cut
        routes, view, columns = Routes(cut.layout), cut.tables.view(), cut.probe(*_TRACED)
        split = routes.to(tuple(cut.layout.outputs), routes.optional.intersection(columns)).split(
            None
        )
        fed = split.feed(split.encode(columns, stores_of(routes, view), {}), _TRACED[0], view)
        tensors = {name: torch.from_numpy(array) for name, array in fed.items()}
        for network, module in zip(cut.layout.networks, cut.modules(), strict=True):
            example = {name: tensors[name] for name in (*network.tensors, *network.takes)}
            tensors.update(zip(network.gives, module(tuple(example.values())), strict=True))
            if isinstance(module, Finished):
                yield module
                continue
            stretching = [
                name
                for name, tensor in network.tensors.items()
                if isinstance(tensor, Vectors)
                and tensor.length == "longest"
                and example[name].shape[1] > 1
            ]
            yield Graph(module.eval(), example, network.gives, stretching)

    def _check(self, networks: Sequence[bytes]) -> None:
        layout = self._routes.layout
        with _running():
            self._checked = Networks(layout, networks, earlier=self._checked)
        scorer = RequestScorer(self._routes, self._cut.tables.view(), self._checked)
        tolerance = _LIVE_TOLERANCE if self._written else _TOLERANCE
        for columns, expected in self._cases():
            if not all(np.isfinite(values).all() for values in expected.values()):
                raise InvalidValueError("the model's outputs are not finite, so it is not exported")
            with _running():
                found = scorer.score(columns, tuple(layout.outputs))
            for name in layout.outputs:
                _compare(name, found[name], expected[name], tolerance)

    def _cases(self) -> Iterator[tuple[Columns, Tensors]]:
        """Yields raw rows to check the bundle on, each with the outputs that they must give."""
        columns = self.probe(*_CHECKED[-1])
        yield columns, (together := self._cut.eager(columns))
        if self._written:
            return
        yield (few := self.probe(*_CHECKED[0])), self._cut.eager(few)
        for row in (slice(start, start + 1) for start in range(_ALONE)):  # Servers join requests.
            yield {n: c[row] for n, c in columns.items()}, {n: t[row] for n, t in together.items()}
        yield from self._cut.examples


def _pruned(network: NetworkSpec, graph: Graph | Finished) -> NetworkSpec:
    tensors = {name: tensor for name, tensor in network.tensors.items() if name in graph.inputs}
    takes = tuple(name for name in network.takes if name in graph.inputs)
    if not tensors and not takes:
        raise InvalidValueError("the model's outputs depend on none of its features")
    return network.model_copy(update={"tensors": tensors, "takes": takes})


def _compare(name: str, found: Any, expected: Any, tolerance: float) -> None:
    if found.shape != expected.shape:
        difference = f"has the shape {found.shape}, not {expected.shape}"
    elif (gap := np.abs(found - expected).max()) > tolerance * max(1, np.abs(expected).max()):
        difference = f"is off by {gap:.2g}"
    else:
        return
    raise InvalidValueError(
        f"the exported {name!r} {difference} on {len(expected)} rows, so nothing was written. A "
        "row's outputs must not depend on other rows, on chance, on state outside the parameters "
        "and buffers, or on what pads a sequence, unless that is its Embedding's padding_key"
    )


@contextlib.contextmanager
def _running() -> Iterator[None]:
    try:
        yield
    except InvalidValueError:
        raise
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InvalidValueError(f"ONNX Runtime cannot run the dense network: {error}") from error


@contextlib.contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            model.eval()
            yield
    finally:
        for module, training in modes:
            module.training = training
