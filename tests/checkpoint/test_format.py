"""Format 1 is read from its description alone, and its saved sample opens in every release.

`format1/` was written by `train(model, optimizers, range(3), path)`. Never write it again.
"""

import json
import pickle
import pickletools
import re
from pathlib import Path

import pyarrow as pa
import pytest
import safetensors.torch
import torch
import xxhash
from plain.hashes import mix
from plain.state import model_state

import longtail as lt
from longtail.table.state import state_of

SAMPLE = Path(__file__).parent / "format1"


def build():
    def embedding(seed, **options):
        return lt.nn.Embedding(lt.Table(2, seed=seed, evict=lt.evict.Capacity(4), **options))

    model = torch.nn.ModuleDict(
        {
            "counted": embedding(1, admit=lt.admit.Counter(2), keep_strings=True),
            "sketched": embedding(2, admit=lt.admit.Bloom(3, 100), dtype="bfloat16"),
        }
    )
    model.scale = torch.nn.Parameter(torch.ones(()))
    return model, [
        lt.optim.Adam([model.counted.table], lr=0.125),
        lt.optim.AdagradDecay([model.sketched.table], lr=0.125, accumulator_decay_step=2),
        torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5),
    ]


def train(model, optimizers, steps, path=None):
    for step in steps:
        keys = [f"id {(n * n + 3 * step) % 11}" for n in range(9)]
        (model.counted(keys).sum() + model.sketched(keys).sum() + model.scale).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        if path:
            lt.save(path, model, optimizers, delta=True, extra={"step": step})


def test_the_saved_sample_opens_whole_and_trains_on_as_it_would_have():
    (loaded, loaded_optimizers), (model, optimizers) = build(), build()
    assert lt.load(SAMPLE, loaded, loaded_optimizers).extra == {"step": 2}
    assert loaded.counted.table.to_arrow()["text"].to_pylist() == ["id 9", "id 7", "id 4", "id 6"]
    train(model, optimizers, range(6))
    train(loaded, loaded_optimizers, range(3, 6))
    assert model_state(loaded) == model_state(model)


def checked(folder, file):
    data = (folder / file["name"]).read_bytes()
    assert (len(data), xxhash.xxh64_hexdigest(data)) == (file["size"], file["xxh64"])
    return data


def read(path, version, name):
    """A reader that knows only docs/checkpoint-format.md."""
    folder = path / f"v{version:08d}"
    text = (folder / "manifest.json").read_bytes()
    manifest = json.loads(text)
    blank = re.sub(rb'(?<="checksum": ")\w{16}', b"0" * 16, text, count=1)
    assert manifest["checksum"] == xxhash.xxh64_hexdigest(blank)
    saved, table = manifest["tables"][name], {"rows": {}, "pending": {}, "bloom": {}}
    if saved["delta"]:
        table = read(path, manifest["parent"]["version"], name)
    for section in ("removed", "rows", "pending", "bloom"):
        for file in saved[section]:
            for row in pa.ipc.open_file(checked(folder, file)).read_all().to_pylist():
                if section == "removed":
                    table["rows"].pop(row["key"], None), table["pending"].pop(row["key"], None)
                else:
                    table[section][row.get("key", row.get("line"))] = row
    dense = safetensors.torch.load(checked(folder, manifest["dense"]))
    return table | {"header": saved["header"], "dense": dense}


def estimate(table, key):
    shape, key = table["header"]["bloom"], key % 2**64
    h = mix(mix(0x9E3779B97F4A7C15) ^ key)
    first = (mix(key) >> 54) * (1 + 2 * shape["lines"]) + 1 + (h * shape["lines"] >> 64)
    starts = []
    while len(starts) < shape["hashes"]:
        h = mix(h)
        starts += [(h >> 9 * i) % 512 // shape["bits"] * shape["bits"] for i in range(7)]

    def least(line):
        words = table["bloom"].get(line, {"words": [0] * 8})["words"]
        counters = [(words[s // 64] >> s % 64) % 2 ** shape["bits"] for s in starts]
        return min(counters[: shape["hashes"]])

    return max(least(first), least(first + shape["lines"]))


@pytest.mark.parametrize("fresh", [False, True])
def test_the_description_is_enough_to_write_a_reader(tmp_path, fresh):
    model, optimizers = build()
    train(model, optimizers, range(3), tmp_path)
    counted, sketched = (read(tmp_path if fresh else SAMPLE, 3, name) for name in model)
    for table, saved in ((model.counted.table, counted), (model.sketched.table, sketched)):
        rows = [row for _, row in sorted(saved["rows"].items())]
        assert all(row.pop("state") for row in rows)
        assert rows == table.to_arrow().to_pylist()
    waiting = model.counted.table.pending().to_pylist()
    assert [row for _, row in sorted(counted["pending"].items())] == waiting != []
    unadmitted = {*lt.keys([f"id {n}" for n in range(12)]).tolist()} - sketched["rows"].keys()
    counts = {key: model.sketched.table.describe(key).count for key in unadmitted}
    assert {key: min(estimate(sketched, key), 2) for key in unadmitted} == counts
    assert set(counts.values()) == {0, 1, 2}
    assert counted["dense"]["model.scale"] == model.scale


def with_header(state, **fields):
    header = json.loads(state["table.header"].numpy().tobytes()) | fields
    return state | {"table.header": torch.tensor(list(json.dumps(header).encode())).byte()}


def test_a_state_dict_may_have_unknown_fields_but_not_a_newer_format():
    model, optimizers = build()
    train(model, optimizers, range(3))
    saved, loaded = model.counted.state_dict(), build()[0].counted
    loaded.load_state_dict(with_header(saved, unknown=1))
    assert model_state(loaded) == model_state(model.counted)
    with pytest.raises(lt.LongtailError, match=r"format 2.*upgrade"):
        loaded.load_state_dict(with_header(saved, format=2))


def test_a_pickled_table_has_a_format_and_names_only_its_public_class(tmp_path):
    tiers = [lt.storage.Memory("1MiB"), lt.storage.Disk(tmp_path)]
    policies = {"admit": lt.admit.Bloom(2, 9), "evict": lt.evict.Idle(3), "storage": tiers}
    table = lt.Table(2, name="user", init=lt.init.Uniform(1, 2), **policies)
    table.trainable, table.local = False, True
    data = pickle.dumps(table, 2)
    names = {name for op, name, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in names if "longtail" in name} == {"longtail Table"}
    copy = pickle.loads(data)
    assert state_of(copy).options == state_of(table).options
    assert (copy.name, copy.seed, copy.trainable, copy.local) == ("user", table.seed, False, True)
    with pytest.raises(lt.LongtailError, match=r"format 2.*upgrade"):
        copy.__setstate__(table.__getstate__() | {"format": 2})
