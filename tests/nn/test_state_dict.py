import copy
import io

import pytest
import safetensors.torch
import torch
from plain.models import Net, optimizers_of, train
from plain.state import model_state

import longtail as lt


def test_tables_are_named_by_their_first_path_and_are_no_parameters():
    model = Net()
    model.spare = lt.Table(2)
    model.named = lt.nn.Embedding(lt.Table(2, name="given"))
    names = ["user", "items", "context.a.b", "given", "spare"]
    assert list(lt.tables(model)) == [table.name for table in lt.tables(model).values()] == names
    assert list(lt.tables(torch.compile(model, backend="eager"))) == names
    assert list(lt.tables(model.user)) == ["table"]
    assert len(list(model.parameters())) == 4


def test_two_tables_of_one_name_are_refused():
    with pytest.raises(lt.LongtailError, match="two tables are named 'same'"):
        lt.tables(Net(name="same"))


def through_state_dict(model):
    other = Net(admit=model.user.table.admit)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    return other


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [through_state_dict, through_torch_save, copy.deepcopy])
@pytest.mark.parametrize("admit", [None, lt.admit.Counter(2), lt.admit.Bloom(2, 100)])
def test_a_copy_has_the_real_rows_and_trains_on_alike(duplicate, admit):
    model = Net(admit=admit)
    train(model, optimizers_of(model), range(3))
    other, before = duplicate(model), model_state(model)
    assert other.items.table is other.context.tables["item"]
    assert model_state(other) == before
    train(other, optimizers_of(other), range(3, 6))
    assert model_state(model) == before
    train(model, optimizers_of(model), range(3, 6))
    assert model_state(other) == model_state(model)


def test_a_state_dict_without_the_rows_is_refused():
    dense = {name: value for name, value in Net().state_dict().items() if "head." in name}
    with pytest.raises(RuntimeError, match=r"user\.table\.header"):
        Net().load_state_dict(dense)


def test_rows_that_do_not_fit_are_refused():
    model = Net()
    train(model, optimizers_of(model), range(1))
    saved = model.user.state_dict()
    with pytest.raises(lt.LongtailError, match="has dim 5, but was saved with dim 4"):
        lt.nn.Embedding(lt.Table(5)).load_state_dict(saved)
    with pytest.raises(lt.LongtailError, match="saved rows"):
        model.user.load_state_dict(saved | {"table.key": saved["table.key"][1:]})
    with pytest.raises(lt.LongtailError, match="a key twice"):
        model.user.load_state_dict(saved | {"table.key": saved["table.key"].clamp(max=30)})
    assert len(model.user.table) == len(saved["table.key"])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_torch_distributed_checkpoint_raises_rather_than_bring_back_dense_weights_alone(tmp_path):
    import torch.distributed.checkpoint as dcp

    model = Net()
    train(model, optimizers_of(model), range(1))
    dcp.save(model.state_dict(), checkpoint_id=tmp_path)
    with pytest.raises(dcp.CheckpointException, match="mismatch"):
        dcp.load(Net().state_dict(), checkpoint_id=tmp_path)
