"""URL GRPC_ADDRESS PARQUET: prints what tritonclient gets with its default arguments, as JSON."""

import json
import sys

import numpy as np
import pyarrow.parquet as pq
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype


def as_array(name, cells):
    """Numbers as FP32, and all else as text, with lists padded."""
    if name in ("age", "item_picture"):
        return np.array(cells, np.float32)
    if not isinstance(cells[0], list):
        return np.array(["" if cell is None else str(cell) for cell in cells], object)
    if name == "tag_weights":
        return np.array(["|".join(map(repr, cell)) for cell in cells], object)
    if name == "tags":
        return np.array(["|".join(cell) for cell in cells], object)
    longest = max(map(len, cells))
    return np.array([[*map(str, cell)] + [""] * (longest - len(cell)) for cell in cells], object)


url, grpc_address, file = sys.argv[1:]
columns, answers = pq.read_table(file).to_pydict(), {}
http = tritonclient.http.InferenceServerClient(url.removeprefix("http://"))
model = http.get_model_metadata("model")
arrays = {one["name"]: as_array(one["name"], columns[one["name"]]) for one in model["inputs"]}
for module, client in [
    (tritonclient.http, http),
    (tritonclient.grpc, tritonclient.grpc.InferenceServerClient(grpc_address)),
]:
    inputs = [
        module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]
    result = client.infer("model", inputs)
    names = [one["name"] for one in model["outputs"]]
    answers[module.__name__] = {name: result.as_numpy(name).tolist() for name in names}
print(json.dumps(answers))
