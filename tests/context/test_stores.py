"""Records and events against a dict and a sorted list."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longtail.data.context import events, records
from longtail.data.context.events import EventBatch, EventFile
from longtail.data.context.records import RecordTable

KEYS = st.sampled_from([0, 1, 2, -1, 2**63 - 1, -(2**63), records._PAGE_STEP + 5])
CONTENTS = st.dictionaries(KEYS, st.binary(min_size=1, max_size=40).map(lambda b: b * len(b)))


def put(table, contents):
    data = np.frombuffer(b"".join(contents.values()), np.uint8)
    sizes = np.array([*map(len, contents.values())], np.int64)
    table.put(np.array([*contents], np.int64), data, sizes)


def read_all(table, keys):
    data, starts, sizes = records.read(table, np.array(keys, np.int64))
    found = zip(keys, starts, sizes, strict=True)
    return {key: data[start : start + size].tobytes() for key, start, size in found if size}


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["put", "remove", "become"]), CONTENTS), max_size=6))
@pytest.mark.parametrize("memory", [None, 2000])
def test_records_behave_as_a_dict_does(memory, tmp_path_factory, steps):
    table, plain = RecordTable(memory, str(tmp_path_factory.getbasetemp())), {}
    for action, contents in steps:
        if action == "put":
            put(table, contents)
            plain |= contents
        elif action == "remove":
            table.remove(np.array([*contents], np.int64))
            plain = {key: plain[key] for key in plain.keys() - contents.keys()}
        else:
            put(other := table.empty_copy(), contents)
            assert table.become(other) == (plain != contents)
            plain = dict(contents)
        assert read_all(table, [*plain, 7, *plain, records._PAGE_STEP]) == plain
        assert sorted(table.keys()) == sorted(plain)
        assert len(table.table) == sum((len(one) + 15) // 128 + 1 for one in plain.values())


def test_an_empty_bag_and_an_unknown_key_read_as_the_missing_record(tmp_path):
    put(table := RecordTable(None, str(tmp_path)), {5: b"x" * 300, 6: b"y"})
    keys, offsets = np.array([6, 7, 5, 6]), np.array([0, 1, 1, 2, 3, 4, 4])
    data, starts, sizes = records.read(table, keys, offsets, np.frombuffer(b"?", np.uint8))
    assert (data[starts].tobytes(), sizes.tolist()) == (b"y??xy?", [1, 0, 0, 300, 1, 0])


def lists(found):
    return [found.pairs[start:end, 1].tolist() for start, end in zip(*found[1:], strict=True)]


@pytest.mark.parametrize(("count", "users", "length"), [(0, 3, 5), (300, 40, 3), (9000, 4, 300)])
@pytest.mark.parametrize("kind", ["file", "batch", "both", "stored"])
def test_a_history_is_the_last_distinct_events_before_its_time(
    kind, count, users, length, monkeypatch, tmp_path
):
    monkeypatch.setattr(events, "_ROWS_AT_ONCE", 7 if count < 1000 else 2048)
    monkeypatch.setattr(events, "_EVENTS_AT_ONCE", 50)
    rng = np.random.default_rng(count)
    happened = (
        rng.integers(-2, users, count),
        rng.integers(-9, 10 + count // 20, count) / 2,
        rng.integers(-3, 3, count),
    )
    parts = [tuple(each[part::3] for each in happened) for part in range(3)]
    if kind == "stored":
        table = RecordTable(None, str(tmp_path))
        for index in (EventFile(parts[:2]), EventBatch(parts[2]), EventBatch(parts[0])):
            index.add_to(table, count + 1)
        pasts = [events.stored(table)]
    elif kind == "both":
        pasts = [EventFile(parts[:2]), EventBatch(parts[2]), EventFile(parts[1:])]
    else:
        pasts = [EventFile(parts) if kind == "file" else EventBatch(happened)]
    who, when = rng.integers(-3, users + 1, 200), rng.integers(-10, 12 + count // 20, 200) / 2
    when[:9] = np.nan
    every = sorted(set(zip(*happened, strict=True)))
    expected = [
        [i for u, t, i in every if u == user and (t < at or (kind == "stored" and np.isnan(at)))]
        for user, at in zip(who, when, strict=True)
    ]
    found = events.histories(pasts, who, when, length)
    assert lists(found) == [one[-length:] for one in expected]
