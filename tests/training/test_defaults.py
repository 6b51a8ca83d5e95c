"""What is fitted to the size of the data."""

import pytest

from longtail.config.layers import build_config, parse_assignment
from longtail.config.resolve import resolved
from longtail.errors import InvalidValueError


@pytest.fixture
def fit():
    base = {"data": {"train": "log.csv", "labels": "click"}, "features": {"user": {"kind": "id"}}}
    return lambda rows, *more: resolved(build_config(base, *map(parse_assignment, more)), rows)


@pytest.mark.parametrize(
    ("rows", "batch_size", "epochs", "sweeps"),
    [
        (1, 128, 20, True),
        (4000, 128, 20, True),
        (200_000, 1024, 20, True),
        (1_800_000, 1024, 20, False),
        (1_900_000, 2048, 20, False),
        (10**7, 4096, 5, False),
        (4 * 10**9, 4096, 1, False),
    ],
)
def test_defaults_follow_the_rows(fit, rows, batch_size, epochs, sweeps):
    config = fit(rows)
    train, steps = config.train, rows / batch_size
    assert (train.batch_size, train.epochs, config.optimizer.auto_shrink) == (
        batch_size,
        epochs,
        sweeps,
    )
    assert train.validate_every <= min(max(steps / 4 + 1, 8), 10_000)
    assert train.patience * train.validate_every >= steps  # The first pass is never cut short.


@pytest.mark.parametrize("setting", ["train.epochs=1", "publish.bundle=live", "warm_start=old"])
def test_one_pass_publishing_and_a_warm_start_turn_the_sweep_off(fit, setting):
    assert fit(50_000, setting).optimizer.auto_shrink is False
    assert fit(50_000, setting, "optimizer.auto_shrink=true").optimizer.auto_shrink


def test_what_is_set_stays(fit):
    given = {"epochs": 3, "batch_size": 7, "validate_every": 2, "patience": 9}
    train = fit(10**9, *(f"train.{key}={value}" for key, value in given.items())).train
    assert train.model_dump(include=set(given)) == given


def test_a_schedule_needs_an_end_beyond_its_warmup(fit):
    with pytest.raises(InvalidValueError, match="all within the warmup of 1,000"):
        fit(4000, "optimizer.schedule={kind='cosine',warmup=1000}")
    with pytest.raises(InvalidValueError, match=r"set optimizer\.schedule\.steps"):
        fit(None, "online.follow=true", "optimizer.schedule.kind=cosine")
