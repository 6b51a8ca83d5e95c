"""Saved optimizer state goes back to the tables and parameters that it was for."""

import pytest
import torch
from torch.optim import lr_scheduler

import longtail as lt


def collection(**rates):
    model = lt.nn.EmbeddingBagCollection({name: lt.Table(2) for name in rates})
    groups = [{"tables": [model.tables[name]], "lr": lr} for name, lr in rates.items()]
    return model, lt.optim.Adagrad(groups)


def rates(optimizer):
    return [group["lr"] for group in optimizer.param_groups]


def layers():
    return torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))


def test_groups_are_matched_by_their_tables(tmp_path):
    lt.save(tmp_path, *collection(user=0.5, item=0.25))
    model, optimizer = collection(item=1, user=1)
    lt.load(tmp_path, model, optimizer)
    assert rates(optimizer) == [0.25, 0.5]
    model, optimizer = collection(shop=2, user=3)
    assert "optimizer 0 (longtail.Adagrad)" in lt.load(tmp_path, model, optimizer, strict=False).new
    assert rates(optimizer) == [2, 3]


def test_optimizers_and_schedulers_are_matched_by_their_parameters(tmp_path):
    def build(*numbers):
        model = layers()
        optimizers = [torch.optim.Adam(model[n].parameters()) for n in numbers]
        return model, optimizers, [lr_scheduler.StepLR(one, 1) for one in optimizers]

    model, optimizers, schedules = build(0, 1)
    optimizers[1].step(), schedules[1].step()
    lt.save(tmp_path, model, optimizers + schedules)
    model, (optimizer,), (schedule,) = build(1)
    lt.load(tmp_path, model, [optimizer, schedule])
    assert (rates(optimizer), schedule.last_epoch) == (rates(optimizers[1]), 1)


def test_moments_follow_parameters_that_are_listed_in_another_order(tmp_path):
    model, other = layers(), layers()
    saved = torch.optim.Adam(model.parameters())
    loaded = torch.optim.Adam([*other[1].parameters(), *other[0].parameters()])
    model(torch.randn(3, 2)).square().sum().backward()
    saved.step()
    lt.save(tmp_path, model, saved)
    lt.load(tmp_path, other, loaded)
    for was, now in zip(model.parameters(), other.parameters(), strict=True):
        assert torch.equal(loaded.state[now]["exp_avg"], saved.state[was]["exp_avg"])


def test_an_optimizer_whose_parameter_changed_shape_starts_afresh(tmp_path):
    old, new = torch.nn.Linear(2, 1), torch.nn.Linear(3, 1)
    lt.save(tmp_path, old, torch.optim.Adam(old.parameters()))
    report = lt.load(tmp_path, new, torch.optim.Adam(new.parameters()), strict=False)
    assert report.new == ["weight", "optimizer 0 (torch.Adam)"]


def test_a_trained_table_that_the_model_does_not_hold_is_refused(tmp_path):
    model = layers()
    model.hidden = [lt.nn.Embedding(lt.Table(2, name="user"))]
    with pytest.raises(lt.LongtailError, match="SGD trains table 'user', which is not in the"):
        lt.save(tmp_path, model, lt.optim.SGD([model.hidden[0].table]))


def test_a_schedule_with_milestones_carries_on(tmp_path):
    def build():
        optimizer = torch.optim.SGD((model := layers()).parameters(), lr=1)
        phases = [lr_scheduler.LinearLR(optimizer), lr_scheduler.MultiStepLR(optimizer, [1])]
        return model, [optimizer, lr_scheduler.SequentialLR(optimizer, phases, [2])]

    lt.save(tmp_path, *build())
    model, (optimizer, schedule) = build()
    lt.load(tmp_path, model, [optimizer, schedule])
    for _ in range(3):
        optimizer.step(), schedule.step()
    assert rates(optimizer) == [0.1]
