"""A model's inputs and outputs, as the Open Inference Protocol describes them."""

from typing import Any

from longtail.bundle.layout import Integers
from longtail.data.features import Number, Vector
from longtail.serving.version import Version


def describe(name: str, version: Version) -> dict[str, Any]:
    """Each input has the form that can carry any of its values. Others are accepted too."""
    spec = version.layout.spec
    inputs = {column: _tensor(column, "BYTES") for column in spec.columns}
    texts: set[str] = set()
    for feature_name, feature in spec.features.items():
        columns = spec.columns_of(feature_name)
        if isinstance(feature, Vector) or (isinstance(feature, Number) and not feature.separator):
            size = feature.size if isinstance(feature, Vector) else None
            wide = isinstance(feature, Number) and (feature.float64 or feature.codes)
            if columns[0] not in texts:
                inputs[columns[0]] = _tensor(columns[0], "FP64" if wide else "FP32", size)
        else:
            texts.update(columns)
            inputs |= {column: _tensor(column, "BYTES") for column in columns}
    for network in version.layout.networks:
        for one in (one for one in network.tensors.values() if isinstance(one, Integers)):
            [column] = spec.columns_of(one.feature)
            inputs[column] = _tensor(column, "INT64", spec.features[one.feature].width)
    return {
        "name": name,
        "versions": [str(version.number)],
        "platform": "longtail",
        "inputs": list(inputs.values()),
        "outputs": [_tensor(n, "FP32", one.size) for n, one in version.layout.outputs.items()],
    }


def _tensor(name: str, datatype: str, size: int | None = None) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [-1, size] if size else [-1]}
