"""What every optimizer promises."""

import copy

import numpy as np
import pytest
import torch
from plain.state import see, state

import longtail as lt

ALL = [getattr(lt.optim, name) for name in lt.optim.__all__]


@pytest.mark.parametrize("rule", ALL)
def test_only_the_rows_seen_move_and_the_gradient_is_consumed(rule):
    table = lt.Table(5)
    optimizer = rule([table], lr=0.1, weight_decay=0.1)
    see(table, optimizer, [1, 2])
    before = table.lookup([1, 2])
    see(table, optimizer, [2])
    assert (table.lookup([1, 2]) == before).all(1).tolist() == [True, False]
    after = state(table)
    optimizer.step()
    assert state(table) == after


@pytest.mark.parametrize("rule", ALL)
@pytest.mark.parametrize("length", [1, 20])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), "overflow"])
def test_a_gradient_that_is_not_finite_changes_no_table(rule, length, bad):
    good, poisoned = lt.Table(17, name="good"), lt.Table(17, name="poisoned")
    optimizer = rule([good, poisoned], lr=0.1)
    see(poisoned, optimizer, [0, 1])
    before = state(good), state(poisoned)
    lt.nn.Embedding(good)([1]).sum().backward()
    grad = torch.ones(2, 17)
    grad[:, 16] = 3e38 if bad == "overflow" else bad  # Each is finite, but not their sum.
    lt.nn.EmbeddingBag(poisoned, "sum")(np.tile(np.arange(length), (2, 1))).backward(grad)
    with pytest.raises(lt.LongtailError, match="table 'poisoned' is NaN"):
        optimizer.step()
    optimizer.step()  # Both gradients are gone.
    assert (state(good), state(poisoned)) == before


@pytest.mark.parametrize(("rule", "gradient"), [(lt.optim.Adam, 1e20), (lt.optim.SGD, 1e38)])
def test_a_gradient_that_would_overflow_a_row_or_its_state_is_refused(rule, gradient):
    table = lt.Table(1)
    optimizer = rule([table], lr=10)
    lt.nn.Embedding(table)([1]).backward(torch.tensor([[gradient]]))
    with pytest.raises(lt.LongtailError, match="too large to square"):
        optimizer.step()


def test_groups_have_their_own_settings():
    a, b, c = (lt.Table(1, init=lt.init.Constant(0)) for _ in range(3))
    optimizer = lt.optim.SGD([{"tables": [a], "lr": 2}, {"tables": {"b": b}}], lr=1)
    optimizer.add_param_group({"tables": c, "lr": 3})
    for table in (a, b, c):
        see(table, optimizer, [0])
    assert [table.lookup([0]).item() for table in (a, b, c)] == [-2, -1, -3]


def test_settings_survive_a_state_dict_and_a_copy():
    table = lt.Table(1, init=lt.init.Constant(0))
    saved = lt.optim.SGD([table], lr=2).state_dict()
    optimizer = lt.optim.SGD([table], lr=1)
    optimizer.load_state_dict(saved)
    twin, twin_optimizer = copy.deepcopy((table, optimizer))
    see(twin, twin_optimizer, [0])
    assert (twin.lookup([0]).item(), len(table)) == (-2, 0)


def test_a_closure_runs_before_the_update():
    table = lt.Table(1, init=lt.init.Constant(3))

    def closure():
        loss = lt.nn.Embedding(table)([0]).sum()
        loss.backward()
        return loss

    assert lt.optim.SGD([table], lr=1).step(closure) == 3
    assert table.lookup([0]) == 2


def test_a_new_optimizer_takes_the_table_over_with_its_state():
    table = lt.Table(1, init=lt.init.Constant(0))
    first = lt.optim.Adagrad([table], lr=1)
    see(table, first, [0] * 3)
    second = lt.optim.Adagrad([table], lr=1)
    with pytest.raises(lt.LongtailError, match="one at a time"):
        first.step()
    see(table, second, [0] * 4)
    assert table.lookup([0]).item() == pytest.approx(-1 - 4 / 5)


def test_another_rule_starts_afresh_at_its_first_step_and_not_before():
    table = lt.Table(1, init=lt.init.Constant(0))
    optimizer = lt.optim.Adagrad([table], lr=1)
    see(table, optimizer, [0])
    before = state(table)
    optimizer = lt.optim.Adam([table], lr=1)
    assert state(table) == before
    see(table, optimizer, [0])
    assert table.lookup([0]).item() == pytest.approx(-2)  # Adam's first step has the size of lr.


def test_grad_scaler_is_refused_by_name():
    table, scaler = lt.Table(1), torch.amp.GradScaler("cpu")
    optimizer = lt.optim.SGD([table])
    scaler.scale(lt.nn.Embedding(table)([0]).sum()).backward()
    with pytest.raises(lt.LongtailError, match="GradScaler"):
        scaler.step(optimizer)
    assert len(table) == 0


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda t: lt.optim.SGD([]), "no tables"),
        (lambda t: lt.optim.SGD(torch.nn.Linear(1, 1).parameters()), "not Parameter"),
        (lambda t: lt.optim.SGD([t, t]), "listed twice"),
        (lambda t: lt.optim.SGD([{"params": [t]}]), "'tables'"),
        (lambda t: lt.optim.SGD([t], lr=-1), "lr must be at least 0"),
        (lambda t: lt.optim.SGD([{"tables": [t], "lr": float("nan")}]), "lr must be finite"),
        (lambda t: lt.optim.SGD([{"tables": [t], "momentum": 0.9}]), "no setting 'momentum'"),
        (lambda t: lt.optim.Adagrad([t], eps=0), "0 by 0"),
        (lambda t: lt.optim.Adam([t], betas=(0.9, 1)), r"betas\[1\] must be below 1"),
    ],
)
def test_bad_settings_are_refused_and_the_old_optimizer_goes_on(make, words):
    table = lt.Table(1)
    old = lt.optim.SGD([table])
    with pytest.raises(lt.LongtailError, match=words):
        make(table)
    see(table, old, [0])
    assert len(table) == 1


def test_ftrl_warms_up_from_a_rate_of_zero():
    table = lt.Table(3)
    table.upsert([1], [[0.3, 0, -7]])
    before, optimizer = table.lookup([1]), lt.optim.FTRL([table], l1=0.1)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step)
    see(table, optimizer, [1])
    assert (table.lookup([1]) == before).all()
    schedule.step()
    see(table, optimizer, [1])
    np.testing.assert_allclose(table.lookup([1]), before - 0.007, atol=1e-3)


def test_with_several_ranks_only_a_local_or_frozen_table_steps():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    table, frozen = lt.Table(2, name="users"), lt.Table(2)
    frozen.trainable = False
    optimizer = lt.optim.SGD([frozen, table])
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        with pytest.raises(lt.LongtailError, match=r"'users' .* 2 torch.distributed.*local = True"):
            see(table, optimizer, [1])
        assert len(table) == 0
        table.local = True
        optimizer.step()
    finally:
        torch.distributed.destroy_process_group()
    assert len(table) == 1
