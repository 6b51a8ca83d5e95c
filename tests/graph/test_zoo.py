"""Every model computes under lt.compile what it computes eagerly."""

import pytest
from plain.zoo import VARIANTS, random_inputs, randomised, recommender

from longtail.models.zoo import ZOO

pytestmark = pytest.mark.compiles

QUICK = ["dlrm", "deepfm", "mmoe"]
LENGTHS = [(3, 0, 1, 4, 2, 2, 1), (1, 2, 6, 3, 0, 2, 2, 5, 1, 1, 3), (2, 5, 1, 1, 2, 2, 2, 1, 0)]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in ZOO]
)
def test_a_model_equals_eager_across_modes_and_shapes(twins, name):
    net = randomised(recommender(VARIANTS[name]).net)
    both = twins(net)
    for lengths, training in zip([*LENGTHS, LENGTHS[0]], [True, False, True, False], strict=True):
        both.train(training)
        both.check(random_inputs(net.schema, lengths), grads=training)
    assert both.captures
    assert not both.compiled._backend.eager
