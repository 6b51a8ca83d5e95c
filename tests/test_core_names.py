"""Python gives the core its choices by name, so both must know the same names."""

from typing import get_args

import pytest

from longtail import _core
from longtail.bundle import layout, rows
from longtail.data import kinds
from longtail.data.features import encoder
from longtail.table.state import LARGEST


@pytest.mark.parametrize(
    ("names", "enum"),
    [
        (LARGEST, _core.Dtype),
        (get_args(kinds.Mode), _core.lookup.Mode),
        (get_args(kinds.TimePart), _core.features.TimePart),
        (get_args(layout.Pooling), _core.lookup.Mode),
        (get_args(layout.Combine), _core.serving.Combine),
        (get_args(layout.Precision), _core.serving.Precision),
        (get_args(rows.Encoding), _core.serving.Encoding),
        ([problem.name for problem in encoder._PROBLEMS], _core.features.Problem),
    ],
)
def test_python_knows_just_the_cores_choices(names, enum):
    assert set(names) == set(enum.__members__)
