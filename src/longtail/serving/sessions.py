"""Runs the parts of a dense network: on ONNX Runtime, or as tables of polynomials."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from longtail._core import tabulated as core
from longtail.errors import InvalidValueError

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and this is read at import.

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

onnxruntime.disable_telemetry_events()

_TERMS = 6
BAD_INDEX = -(2**31)
"""What an exported network puts in place of a negative index that torch would refuse."""


def encode(origins: Sequence[NDArray[Any]], coefficients: Sequence[NDArray[Any]]) -> bytes:
    """Makes a polynomials file from each input's (P,) origins and (P, 6, width) coefficients."""
    schema = _schema(coefficients[0][0].size)
    inputs = np.repeat(np.arange(len(origins), dtype=np.int32), list(map(len, origins)))
    flat = np.concatenate(coefficients).ravel()
    terms = pa.FixedSizeListArray.from_arrays(flat, type=schema.field("coefficients").type)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, schema) as writer:
        writer.write_batch(pa.record_batch([inputs, np.concatenate(origins), terms], schema=schema))
    return bytes(sink.getvalue())


class Polynomials:
    """Maps (B, F) numbers to (B, F * width). Any number of threads may run it at once."""

    def __init__(self, file: bytes, threads: int = 1) -> None:
        batch = pa.ipc.open_file(file).get_batch(0)
        batch.validate(full=True)
        size = getattr(batch.schema.types[-1], "list_size", 0)
        if not size or size % _TERMS or batch.schema != _schema(size):
            raise ValueError("its columns are not those of a table of polynomials")
        inputs = batch["input"].to_numpy()
        self._starts = [0, *(np.flatnonzero(np.diff(inputs)) + 1).tolist(), len(inputs)]
        self._origins, self._threads = batch["origin"].to_numpy(), threads
        self._coefficients = (
            batch["coefficients"].flatten().to_numpy().reshape(-1, _TERMS, size // _TERMS)
        )

    def only(self, inputs: Sequence[int] | None) -> "Polynomials":
        """Makes the table of some of the F inputs, or gives this one for None."""
        if inputs is None:
            return self
        some, spans = copy.copy(self), [np.arange(*self._starts[i : i + 2]) for i in inputs]
        some._starts, pieces = np.cumsum([0, *map(len, spans)]).tolist(), np.concatenate(spans)
        some._origins, some._coefficients = self._origins[pieces], self._coefficients[pieces]
        return some

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        (x,) = inputs.values()
        out = np.empty((len(x), x.shape[1] * self._coefficients.shape[2]), np.float32)
        core.evaluate(self._origins, self._coefficients, self._starts, 0, x, out, self._threads)
        return [out]


def _schema(size: int) -> pa.Schema:
    terms = pa.list_(pa.float32(), size)
    return pa.schema({"input": pa.int32(), "origin": pa.float32(), "coefficients": terms})


class OnnxSession:
    """Runs one ONNX graph, from any number of threads at once.

    Attributes:
        types: Those of what it gives, such as `tensor(float)`.
    """

    def __init__(
        self, model: bytes, gives: Sequence[str], threads: int = 1, *, optimized: bool = True
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4  # Its errors are raised too.
        options.add_session_config_entry("session.force_spinning_stop", "1")  # Other steps follow.
        if not optimized:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._session.disable_fallback()
        # The checks of its Python wrapper take as long as a small graph, and are made again inside.
        self._run = partial(getattr(self._session, "_sess", self._session).run, list(gives))
        self.types: list[str] = [output.type for output in self._session.get_outputs()]

    def evaluate(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Runs it on values that are no request's."""
        outputs: list[NDArray[Any]] = self._run(inputs, None)
        return outputs

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        try:
            return self.evaluate(inputs)
        except (InvalidArgument, Fail, RuntimeException) as error:
            reason = str(error).rpartition("Status Message: ")[2]
            if str(BAD_INDEX) in reason:
                reason = "an index is negative"
            elif "Out of range value in index" in reason:
                reason = "an index is negative or past the end"
            elif not isinstance(error, InvalidArgument):  # As an index past an embedding's end is.
                raise
            raise InvalidValueError(f"the network cannot take these values: {reason}") from None
