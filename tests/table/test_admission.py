import numpy as np
import pytest
from plain.state import column, random_keys, see, state

import longtail as lt
from longtail.admit import Bloom, Counter


def filtered(admit, **options):
    table = lt.Table(1, init=lt.init.Constant(10), admit=admit, **options)
    return table, lt.optim.SGD([table], lr=1)


@pytest.mark.parametrize("admit", [Counter(3), Bloom(3, 1000)], ids=str)
def test_the_step_that_reaches_the_threshold_creates_the_row_and_applies_its_gradient(admit):
    table, optimizer = filtered(admit)
    read = []
    for _ in range(5):
        read.append(lt.nn.Embedding(table)([7]).item())
        see(table, optimizer, [7])
    assert read == [0, 0, 0, 9, 8]
    assert column(table, "count") == {7: 5}


@pytest.mark.parametrize("min_count", [2, 3, 4, 5, 17, 257])
@pytest.mark.parametrize("kind", [Counter, lambda n: Bloom(n, 1000)])
def test_duplicates_count_and_one_short_is_not_enough(kind, min_count):
    table, optimizer = filtered(kind(min_count))
    see(table, optimizer, [1] * min_count + [2] * (min_count - 1))
    assert table.contains([1, 2]).tolist() == [True, False]
    assert table.describe(2).count == min_count - 1
    see(table, optimizer, [2])
    assert table.lookup([1, 2])[:, 0].tolist() == [10 - min_count, 9]


def test_describe_says_why_an_id_is_or_is_not_in():
    table, optimizer = filtered(Counter(3), keep_strings=True)
    see(table, optimizer, ["in"] * 3)
    see(table, optimizer, ["waiting"])
    inside, waiting, unknown = map(table.describe, ["in", "waiting", "unknown"])
    assert (inside.admitted, inside.count, inside.last_step, inside.vector) == (True, 3, 1, [7])
    assert (waiting.admitted, waiting.count, waiting.last_step) == (False, 1, 2)
    assert (waiting.text, waiting.vector) == ("waiting", None)
    assert (unknown.admitted, unknown.count, unknown.last_step) == (False, 0, None)


def test_remove_takes_an_exact_count_but_does_not_lower_a_bloom_filter():
    for admit, returns in ((Counter(3), False), (Bloom(3, 1000), True)):
        table, optimizer = filtered(admit)
        see(table, optimizer, [1, 1, 1, 2, 2])
        table.remove([1, 2])
        see(table, optimizer, [1, 2])
        assert table.contains([1, 2]).tolist() == [returns] * 2
        table.clear()
        see(table, optimizer, [1, 2])
        assert len(table) == 0


def test_a_bloom_filter_says_that_it_cannot_list():
    with pytest.raises(lt.LongtailError, match="cannot list"):
        filtered(Bloom(3, 1000))[0].pending()


@pytest.mark.parametrize(
    ("min_count", "error_rate", "batch"),
    [(2, 0.01, 5000), (3, 0.05, 5000), (20, 0.01, 5000), (300, 0.02, 5000), (2, 0.01, 200_000)],
)
def test_false_admissions_stay_within_the_error_rate_for_ever(min_count, error_rate, batch):
    """The worst case: every id comes one short. The stream is many times the capacity."""
    table, optimizer = filtered(Bloom(min_count, 30_000, error_rate))
    steps, worst = (400_000 if min_count < 100 else 150_000) // batch + 2, 0
    for step in range(steps):
        before = len(table)
        see(table, optimizer, np.repeat(random_keys(batch, step), min_count - 1))
        worst = max(worst, (len(table) - before) / batch)
    assert 0 < worst <= error_rate


def test_a_bloom_filter_remembers_ids_within_its_capacity_and_then_forgets():
    table, optimizer = filtered(Bloom(3, 50_000, 0.001))
    for step in range(300):  # Each id comes three times, with 40,000 others in between.
        laps = [lap for lap in (step, step - 13, step - 26) if lap >= 0]
        see(table, optimizer, np.concatenate([random_keys(1000, lap) for lap in laps]))
    assert all(table.contains(random_keys(1000, lap)).all() for lap in range(274))
    assert sum(table.describe(key).count > 0 for key in random_keys(1000, 299)) == 1000
    for step in range(300, 500):
        see(table, optimizer, random_keys(1000, step))
    assert sum(table.describe(key).count > 0 for key in random_keys(1000, 299)) < 10


@pytest.mark.parametrize("admit", [Counter(2), Bloom(2, 1000)], ids=str)
def test_a_refused_step_counts_nothing(admit):
    table, optimizer = filtered(admit)
    before = state(table)
    (lt.nn.Embedding(table)([1, 2]) * float("nan")).sum().backward()
    with pytest.raises(lt.LongtailError):
        optimizer.step()
    assert state(table) == before


@pytest.mark.parametrize(
    "make",
    [
        lambda: Counter(0),
        lambda: Counter(2.5),
        lambda: Counter(2, max_pending=0),
        lambda: Bloom(2, 0),
        lambda: Bloom(2, 10, error_rate=1),
        lambda: Bloom(70_000, 10),
        lambda: Bloom(2, 10**15),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(lt.LongtailError, match=r"Counter|Bloom"):
        make()
