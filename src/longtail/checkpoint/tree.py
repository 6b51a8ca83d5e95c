"""Nested torch state as one safetensors file, with no pickle.

The tensors are named by their paths. The entry ".tree" holds, as UTF-8 JSON, the nesting around
them: plain values stand for themselves, and anything else is an object with one key, its kind.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch

from longtail.errors import CheckpointError

_TREE = ".tree"
# The types that every safetensors reads. Tensors of any other are kept as their bytes.
_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_COMMON = (*_FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def encode(state: Mapping[str, Any]) -> bytes:
    tensors: dict[str, torch.Tensor] = {}
    tree = json.dumps(_flatten(state, "", tensors))
    tensors[_TREE] = torch.frombuffer(bytearray(tree, "utf-8"), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def decode(data: bytes) -> Any:
    tensors = safetensors.torch.load(data)
    return _rebuild(json.loads(tensors[_TREE].numpy().tobytes()), tensors)


def _flatten(value: Any, path: str, tensors: dict[str, torch.Tensor]) -> Any:
    def child(key: object, item: Any) -> Any:
        return _flatten(item, f"{path}.{key}" if path else str(key), tensors)

    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if np.isfinite(value) else {"float": repr(value)}
    if isinstance(value, Mapping):
        pairs = [[child("key", key), child(key, item)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, list | tuple):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if torch.nn.parameter.is_lazy(value):
        raise CheckpointError(f"cannot save {path}: it is lazy and has no value yet; run a batch")
    if _is_plain_tensor(value):
        name = path if path not in tensors else f"{path}#{len(tensors)}"
        # A copy: training may go on meanwhile, and safetensors refuses tied weights.
        tensors[name] = value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        if value.dtype in _COMMON:
            return {"tensor": name}
        tensors[name] = tensors[name].reshape(-1).view(torch.uint8)
        return {"bytes": [name, str(value.dtype).removeprefix("torch."), list(value.shape)]}
    raise CheckpointError(
        f"cannot save {path}, a {type(value).__name__}: a checkpoint holds only dense tensors, "
        "numbers, text, and lists, tuples and dicts of those"
    )


def _is_plain_tensor(value: Any) -> bool:
    strided = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return strided and not (value.is_meta or value.is_quantized)


def _rebuild(node: Any, tensors: Mapping[str, torch.Tensor]) -> Any:
    match node:
        case {"tensor": name}:
            return tensors[name]
        case {"bytes": [name, kind, shape]}:
            if not isinstance(dtype := vars(torch).get(kind), torch.dtype):
                raise CheckpointError(f"{name} is of type {kind}, which needs a newer torch")
            return tensors[name].clone().view(dtype).reshape(shape)  # The copy is aligned.
        case {"counter": pairs}:
            return Counter(_rebuild({"dict": pairs}, tensors))
        case {"float": text}:
            return float(text)
        case {"tuple": items}:
            return tuple(_rebuild(item, tensors) for item in items)
        case {"dict": pairs}:
            return {_rebuild(key, tensors): _rebuild(item, tensors) for key, item in pairs}
        case list():
            return [_rebuild(item, tensors) for item in node]
    return node
