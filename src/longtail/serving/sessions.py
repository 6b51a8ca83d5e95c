"""The dense networks, on ONNX Runtime."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from numpy.typing import NDArray

from longtail.errors import InvalidValueError
from longtail.serving.layout import Network
from longtail.serving.polynomials import Polynomials

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is on by default, and this is read at import.

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

onnxruntime.disable_telemetry_events()


class Session:
    """One network with its weights. Any number of threads may run it at once."""

    def __init__(self, model: bytes, gives: Sequence[str], threads: int = 1) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.log_severity_level = 4  # Its errors are raised too.
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._session.disable_fallback()
        self._gives = list(gives)

    def run(self, inputs: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        try:
            outputs: list[NDArray[Any]] = self._session.run(self._gives, inputs)
        except InvalidArgument as error:  # Such as an index past the end of a dense embedding.
            reason = str(error).rpartition("Status Message: ")[2]
            raise InvalidValueError(f"the network cannot take these values: {reason}") from None
        return outputs


AnySession = Session | Polynomials


def open_session(file: bytes, network: Network, threads: int = 1) -> AnySession:
    if network.kind == "polynomials":
        return Polynomials(file, threads)
    return Session(file, network.gives, threads)
