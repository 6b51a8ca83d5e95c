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
    ("rows", "batch_size", "epochs", "every", "patience"),
    [
        (1, 128, 30, 1, 4),
        (4000, 128, 30, 32, 4),
        (200_000, 1024, 30, 196, 2),
        (1_800_000, 1024, 11, 1758, 1),
        (1_900_000, 2048, 11, 928, 1),
        (10**7, 4096, 2, 2442, 1),
        (4 * 10**9, 4096, 1, 10_000, 98),
    ],
)
def test_defaults_follow_the_rows(fit, rows, batch_size, epochs, every, patience):
    train = fit(rows).train
    found = train.batch_size, train.epochs, train.validate_every, train.patience
    assert found == (batch_size, epochs, every, patience)


@pytest.mark.parametrize("setting", ["seed=0", "publish.bundle=live", "warm_start=old"])
@pytest.mark.parametrize("rows", [900_000, 1_100_000])
def test_no_size_or_flag_changes_the_regularisation(fit, rows, setting):
    assert fit(rows, setting).optimizer == fit(50_000).optimizer


def test_the_sweep_replaces_fading(fit):
    assert (
        fit(50_000).optimizer.fade > fit(50_000, "optimizer.auto_shrink=true").optimizer.fade == 0
    )


def test_only_a_long_epoch_must_gain_enough_to_earn_another(fit):
    gains = [fit(rows).train.min_gain for rows in (200_000, 2_000_000, 10**9)]
    assert gains == [0, 0.0003, 0]  # The last has one epoch, which nothing should cut short.
    assert fit(10**9, "train.epochs=9").train.min_gain == 0.0005


def test_what_is_set_stays(fit):
    given = {"epochs": 3, "batch_size": 7, "validate_every": 2, "patience": 9}
    train = fit(10**9, *(f"train.{key}={value}" for key, value in given.items())).train
    assert train.model_dump(include=set(given)) == given


def test_a_schedule_needs_an_end_beyond_its_warmup(fit):
    with pytest.raises(InvalidValueError, match="all within the warmup of 1,000"):
        fit(4000, "optimizer.schedule={kind='cosine',warmup=1000}")
    with pytest.raises(InvalidValueError, match=r"set optimizer\.schedule\.steps"):
        fit(None, "online.follow=true", "optimizer.schedule.kind=cosine")


def test_a_stored_rule_of_one_feature_keeps_its_first_sum(fit):
    stored = fit(9, "optimizer.features.user.name=rowwise_adagrad").written()
    del stored["optimizer"]["fade"]
    assert build_config(stored).optimizer.rule_of("user").initial_accumulator_value == 1e-10
