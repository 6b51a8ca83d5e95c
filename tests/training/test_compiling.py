"""When the trainer compiles, and that a compiled run still resumes bit for bit."""

import pytest

from longtail.graph import Compiled
from longtail.training.trainer import train

pytestmark = pytest.mark.compiles


@pytest.fixture
def calls(monkeypatch):
    """The number of rows in each compiled call that ran."""
    seen, forward = [], Compiled.forward

    def counted(self, inputs):
        outputs = forward(self, inputs)
        assert len(self._backend.captures) == 1
        seen.append(len(inputs.embeddings))
        return outputs

    monkeypatch.setattr(Compiled, "forward", counted)
    return seen


def test_a_run_is_not_compiled_unasked(configure, calls, tmp_path):
    train(configure(), tmp_path)
    assert not calls


_DIN = "model.name=din features.tags={kind='id_list',pooling='sequence',table='item_id'}"


@pytest.mark.parametrize(
    "settings", ["model.name=deepfm", pytest.param(_DIN, marks=pytest.mark.slow)]
)
def test_a_compiled_run_resumes_exactly(configure, calls, interrupt, outcome, tmp_path, settings):
    config = configure(
        *settings.split(), "train.compile=true", "train.patience=1", "train.validate_every=12"
    )
    train(config, tmp_path / "whole")
    assert set(calls) == {256}
    assert len(calls) <= 8000 // 256 - 9  # Batch norm's first steps are eager.
    interrupt(config, tmp_path / "run", 17)
    train(config, tmp_path / "run")
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
