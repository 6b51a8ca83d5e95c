import json

import pytest
import torch
from torch.optim import lr_scheduler

from longtail.config.optimizer import Schedule
from longtail.training.step.local import LocalBackend
from longtail.training.trainer import train

TORCH = {
    "linear": lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.1, 20),
    "cosine": lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 20, 0.1),
    "exponential": lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 20)),
}


@pytest.mark.parametrize("kind", TORCH)
def test_after_its_warmup_a_schedule_is_torchs_and_then_stays(kind):
    schedule = Schedule(kind=kind, warmup=4, steps=24, floor=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, expected = TORCH[kind](optimizer), [0.25, 0.5, 0.75, 1]
    for _ in range(20):
        optimizer.step()
        scheduler.step()
        expected += scheduler.get_last_lr()
    assert list(map(schedule.factor, range(1, 27))) == pytest.approx([*expected, 0.1, 0.1])


def test_inverse_sqrt_falls_to_its_floor():
    schedule = Schedule(kind="inverse_sqrt", warmup=100)
    assert [schedule.factor(step) for step in (50, 400, 10**9)] == [0.5, 0.5, 0.01]


def test_the_schedule_spans_the_run_and_scales_every_optimizer(configure, tmp_path, monkeypatch):
    rates, step = [], LocalBackend.step

    def note_and_step(backend, batch, **options):
        loss = step(backend, batch, **options)
        rates.append([group["lr"] for each in backend.optimizers for group in each.param_groups])
        return loss

    monkeypatch.setattr(LocalBackend, "step", note_and_step)
    parts = ["optimizer.wide={name='ftrl',lr=0.5}", "optimizer.dense={name='adagrad',lr=0.04}"]
    parts += ["tables.statistics=[]"]
    train(configure("optimizer.schedule={kind='linear',warmup=2}", *parts), tmp_path)
    assert (rates[0], rates[1]) == ([0.01, 0.25, 0.02], [0.02, 0.5, 0.04])
    assert rates[-1] == pytest.approx([0.0002, 0.005, 0.0004])
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert [line["lr_factor"] for line in lines if line["kind"] == "train"][-1] == 0.01
