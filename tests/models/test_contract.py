"""What every model promises, a user's own included. A new one joins by being in the zoo."""

import pytest
import torch
from plain.zoo import (
    FEATURES,
    ON_HISTORIES,
    ROWS,
    VARIANTS,
    random_inputs,
    randomised,
    recommender,
    tasks_for,
)
from torch.utils._pytree import tree_leaves, tree_map

import longtail as lt
from longtail.data.features import FeatureSpec, Targets
from longtail.models.schema import Task
from longtail.models.zoo import ZOO

MIXES = {
    "all": list(FEATURES),
    "ids": ["user_id", "item_id", "item_history"],
    "dense sides": ["user_taste", "item_picture"],
}
EXTRA = {"user_taste": {"kind": "vector", "column": "item_picture", "size": 2}}


@pytest.fixture(params=VARIANTS.values(), ids=VARIANTS)
def settings(request):
    return request.param


def batch_for(model, features=FEATURES, rows=ROWS):
    tasks = model.schema.tasks
    regression = [task.name for task in tasks if task.regression]
    labels = Targets(labels=[task.name for task in tasks], regression=regression)
    return FeatureSpec(features=features).encode(rows, labels)


def loss_of(model, batch):
    return model.loss(model.net(model.look_up(batch).to(model.net._device)), batch)


def test_the_zoo_has_the_sixteen():
    assert " ".join(ZOO) == (
        "lr wdl deepfm dlrm dcn dcnv2 masknet din dien bst dssm "
        "simple_multitask esmm mmoe ple dbmtl"
    )


@pytest.mark.parametrize("mix", MIXES)
def test_every_parameter_and_table_gets_a_gradient(settings, mix):
    features = {name: (FEATURES | EXTRA)[name] for name in MIXES[mix]}
    if settings["name"] in ON_HISTORIES and mix == "dense sides":
        with pytest.raises(lt.LongtailError, match="needs a history"):
            recommender(settings, features)
        return
    model = recommender(settings, features)
    tables = lt.tables(model)
    optimizer = tables and lt.optim.SGD(tables, lr=1.0)
    loss_of(model, batch_for(model, features)).backward()
    idle = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]
    assert not idle
    if optimizer:
        optimizer.step()
        before = {name: table.to_arrow()["vector"] for name, table in tables.items()}
        loss_of(model, batch_for(model, features)).backward()
        optimizer.step()
        assert not [n for n, table in tables.items() if table.to_arrow()["vector"] == before[n]]


def test_it_fits_a_few_rows(settings):
    """Also a regression label far from zero, which comes back in its own units."""
    tasks = tasks_for(settings)
    if len(tasks) > 1 and settings["name"] != "esmm":
        tasks = [Task("click"), Task("watch", regression=True, mean=105, std=4)]
    quiet = (
        {"dropout": 0}
        if "dropout" in getattr(ZOO.get(settings["name"]), "model_fields", ())
        else {}
    )
    model = recommender(settings | quiet, tasks=tasks)
    batch = batch_for(model, rows=ROWS | {"watch": [100 + x for x in ROWS["watch"]]})
    optimizers = torch.optim.Adam(model.parameters(), 0.01), lt.optim.Adagrad(lt.tables(model), 0.1)
    first = loss_of(model, batch).item()
    for _ in range(25):
        (loss := loss_of(model, batch)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert loss.item() < 0.5 * first
    if tasks[-1].regression:
        errors = model.net._scores(model.look_up(batch))[:, 1] - torch.tensor(batch.labels[:, 1])
        assert errors.abs().mean() < 1.5


@pytest.mark.parametrize("numbers", [{}, {"numbers": {"kind": "periodic"}}], ids=["", "nets"])
@pytest.mark.parametrize("name", ZOO)
def test_a_rare_label_starts_near_its_rate(name, numbers):
    rates = {"click": 0.04, "buy": 0.002}
    tasks = [Task(label, rate=rate) for label, rate in rates.items()]
    model = recommender({"name": name} | numbers, tasks=tasks, init_std=0.01).eval()
    errors = model(batch_for(model)).mean(0) - torch.tensor([*rates.values()]).logit()
    assert errors.abs().max() < 1.2


def test_a_score_does_not_depend_on_the_other_rows(settings):
    net = randomised(recommender(settings).net)
    inputs = random_inputs(net.schema)
    alone = [net._scores(tree_map(lambda x, i=i: x[i : i + 1], inputs)) for i in range(5)]
    torch.testing.assert_close(torch.cat(alone), net._scores(inputs))
    assert all(len(output) == 5 for output in tree_leaves(net(inputs)))
    assert net._scores(inputs).shape == (5, len(net.schema.tasks))


def test_a_weight_of_zero_takes_a_row_out_of_the_loss_and_two_counts_it_twice(settings):
    net = randomised(recommender(settings).net)
    outputs = net(random_inputs(net.schema))
    labels = torch.ones(5, len(net.schema.tasks))
    each = torch.stack([net.loss(outputs, labels, 5 * weights) for weights in torch.eye(5)])
    weights = torch.tensor([0.0, 2, 1, 1, 0.5])
    torch.testing.assert_close(net.loss(outputs, labels, weights), (each * weights).mean())
    torch.testing.assert_close(net.loss(outputs, labels), each.mean())
    assert each.std() > 0


@pytest.mark.parametrize("name", [name for name in VARIANTS if name.split("-")[0] in ON_HISTORIES])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("lengths", [(3, 0, 1, 4, 2), (0, 0, 0, 0, 0), (0, 1, 1, 0, 1)])
def test_padding_in_a_history_changes_nothing(name, training, lengths):
    net = randomised(recommender(VARIANTS[name] | {"dropout": 0}).net).train(training)
    tight = random_inputs(net.schema, lengths)
    padding = torch.arange(9)[:, None] >= torch.tensor(lengths)[:, None, None]
    longer = [torch.nn.functional.pad(x, (0, 0, 0, 9 - x.shape[1])) for x in tight.sequences]
    padded = tight._replace(sequences=tuple(x + padding * torch.randn_like(x) for x in longer))

    def results(inputs):
        outputs = net(inputs)
        loss = net.loss(outputs, torch.eye(len(lengths), 2))
        return net._logits(outputs), loss, torch.autograd.grad(loss, list(net.parameters()))

    torch.testing.assert_close(results(padded), results(tight), atol=1e-4, rtol=1e-3)


def test_under_bfloat16_it_stays_close_and_its_gradients_stay_float32(settings):
    net = randomised(recommender(settings).net)
    inputs = random_inputs(net.schema)
    with torch.autocast("cpu", torch.bfloat16):
        logits = net._logits(net(inputs))
    torch.testing.assert_close(logits, net._logits(net(inputs)), atol=0.15, rtol=0.1)
    with torch.autocast("cpu", torch.bfloat16):
        trained = net.train()(inputs)
    net.loss(trained, torch.eye(5, len(net.schema.tasks))).backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in net.parameters())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_loss_and_gradients(settings):
    net = randomised(recommender(settings).net)
    inputs, labels = random_inputs(net.schema), torch.eye(5, len(net.schema.tasks))

    def results(device):
        loss = net.to(device).loss(net(inputs.to(device)), labels.to(device))
        return [x.cpu() for x in (loss, *torch.autograd.grad(loss, list(net.parameters())))]

    torch.testing.assert_close(results("cuda"), results("cpu"), atol=1e-4, rtol=1e-3)


class Scores(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        return self.net._scores(inputs)


@pytest.mark.parametrize(
    "name", [n if n == "dien" else pytest.param(n, marks=pytest.mark.slow) for n in VARIANTS]
)
def test_one_onnx_graph_serves_any_batch_and_length(name, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    net = randomised(recommender(VARIANTS[name]).net)
    example, dynamic = random_inputs(net.schema, (3, 0, 1, 7, 2)), torch.export.Dim.DYNAMIC
    shapes = tree_map(lambda _: {0: dynamic}, example)
    shapes = shapes._replace(sequences=tuple({0: dynamic, 1: dynamic} for _ in shapes.sequences))
    names = [f"input{i}" for i in range(len(tree_leaves(example)))]
    program = torch.onnx.export(
        Scores(net).eval(),
        (example,),
        dynamic_shapes=(shapes,),
        input_names=names,
        optimize=False,
        verbose=False,
    )
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    for lengths in [(0,), (11, 0, 2)]:
        inputs = random_inputs(net.schema, lengths)
        feed = dict(zip(names, (x.numpy() for x in tree_leaves(inputs)), strict=True))
        [scores] = session.run(None, {one.name: feed[one.name] for one in session.get_inputs()})
        torch.testing.assert_close(torch.from_numpy(scores), net._scores(inputs))
