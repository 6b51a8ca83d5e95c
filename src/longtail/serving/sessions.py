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
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

onnxruntime.disable_telemetry_events()

BAD_INDEX = -(2**31)
"""What an exported network puts in place of a negative index that torch would refuse."""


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
        except (InvalidArgument, Fail, RuntimeException) as error:
            reason = str(error).rpartition("Status Message: ")[2]
            if str(BAD_INDEX) in reason:
                reason = "an index is negative"
            elif "Out of range value in index" in reason:
                reason = "an index is negative or past the end"
            elif not isinstance(error, InvalidArgument):  # As an index past an embedding's end is.
                raise
            raise InvalidValueError(f"the network cannot take these values: {reason}") from None
        return outputs


AnySession = Session | Polynomials


def open_session(file: bytes, network: Network, threads: int = 1) -> AnySession:
    if network.kind == "polynomials":
        return Polynomials(file, threads)
    return Session(file, network.gives, threads)
