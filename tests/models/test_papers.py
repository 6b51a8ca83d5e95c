"""Each model against its paper's equations, written out again in NumPy for one row at a time."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from plain.zoo import VARIANTS, random_inputs, randomised, recommender
from torch import nn

from longtail.models.layers import Dice, Dropout
from longtail.models.schema import Task


def w(tensor):
    return tensor.detach().double().numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def relu(x):
    return np.maximum(x, 0)


def softmax(x):
    return np.exp(x) / np.exp(x).sum()


def standard(x, eps=1e-5):
    return (x - x.mean()) / np.sqrt(x.var() + eps)


def join(*parts):
    return np.concatenate([np.ravel(part) for part in parts])


def run(layer, x):
    """A standard layer, or a stack of them, in evaluation mode."""
    match layer:
        case nn.Sequential():
            for inner in layer:
                x = run(inner, x)
            return x
        case nn.Linear():
            return w(layer.weight) @ x + (0 if layer.bias is None else w(layer.bias))
        case nn.BatchNorm1d():
            x = (x - w(layer.running_mean)) / np.sqrt(w(layer.running_var) + layer.eps)
            return x * w(layer.weight) + w(layer.bias) if layer.affine else x
        case nn.LayerNorm():
            return standard(x) * w(layer.weight) + w(layer.bias)
        case nn.ReLU():
            return relu(x)
        case nn.LeakyReLU():
            return np.where(x > 0, x, 0.01 * x)
        case nn.PReLU():
            return np.where(x > 0, x, w(layer.weight) * x)
        case Dice():
            p = sigmoid(run(layer.norm, x))
            return p * x + (1 - p) * w(layer.alpha) * x
        case Dropout():
            return x
    raise AssertionError(layer)


def rows_of(net, inputs):
    for i in range(len(inputs.numbers)):
        e, numbers = w(inputs.embeddings[i]), w(inputs.numbers[i])
        row = SimpleNamespace(e=e, numbers=numbers, wide=w(inputs.wide[i]), x=join(e, numbers))
        row.of = dict(zip(net.schema.fields, e, strict=True))
        if inputs.sequences:
            assert net.schema.sequences == ("item_history", "category_history")
            items, categories = (w(x[i]) for x in inputs.sequences)
            row.events = [join(items[t], categories[t]) for t in range(inputs.lengths[0][i])]
            row.target = join(row.of["item_id"], row.of["category"])
        yield row


def lr(net, row):
    return w(net.bias) + sum(row.wide) + w(net.weight) @ row.numbers


def wdl(net, row):
    assert "item_by_category" in set(net.schema.wide) - set(net.schema.fields)
    return sum(row.wide) + run(net.deep, row.x)


def deepfm(net, row):
    pairs = sum(u * v for u, v in itertools.combinations(row.e, 2))
    fm = pairs.sum() if len(net.schema.tasks) == 1 else pairs @ w(net.pair_weights)
    return sum(row.wide) + fm + run(net.deep, row.x)


def dlrm(net, row):
    v = [run(net.bottom, row.numbers), *row.e]
    return run(net.top, join(v[0], [v[i] @ v[j] for i in range(len(v)) for j in range(i)]))


def dcn(net, row):
    x = row.x
    for cross in net.crosses:
        x = np.outer(row.x, x) @ w(cross.w.weight[0]) + w(cross.b) + x
    return run(net.head, join(x, run(net.deep, row.x)))


def dcnv2(net, row):
    x = row.x
    for cross in net.crosses:
        x = row.x * (w(cross.weight) @ x + w(cross.bias)) + x
    return run(net.head, join(x, run(net.deep, row.x)))


def dcnv2_stacked(net, row):
    x = row.x
    for v, u in net.crosses:
        x = row.x * (w(u.weight) @ (w(v.weight) @ x) + w(u.bias)) + x
    return run(net.head, run(net.deep, x))


def mask_block(block, row, x):
    mask = run(block.project, relu(run(block.aggregate, row.x)))
    return relu(run(block.norm, w(block.linear.weight) @ (mask * x)))


def layer_normalised(net, row):
    return join([standard(e) for e in row.e], row.numbers) * w(net.gain) + w(net.shift)


def masknet(net, row):
    x = layer_normalised(net, row)
    return run(net.head, join([mask_block(block, row, x) for block in net.blocks]))


def masknet_serial(net, row):
    x = layer_normalised(net, row)
    for block in net.blocks:
        x = mask_block(block, row, x)
    return run(net.head, x)


def head(net, row, *summary):
    return run(net.head, run(net.norm, join(row.x, *summary)))


def din(net, row, normalise=softmax):
    [reader], q = net.readers, row.target
    a = normalise(np.array([run(reader.unit, join(e, q, e - q, e * q))[0] for e in row.events]))
    v = sum((a_j * e_j for a_j, e_j in zip(a, row.events, strict=True)), 0 * q)
    return head(net, row, v, v * q)


def din_unnormalised(net, row):
    return din(net, row, lambda scores: scores)


def gru_states(gru, inputs, attention):
    (wu, wr, wh), (uu, ur, uh), (bu, br, bh) = (
        np.split(w(x), 3)
        for x in (gru.from_input.weight, gru.from_state.weight, gru.from_input.bias)
    )
    h, states = np.zeros(len(bu)), []
    for i, a in zip(inputs, attention, strict=True):
        u = a * sigmoid(wu @ i + uu @ h + bu)
        r = sigmoid(wr @ i + ur @ h + br)
        h = (1 - u) * h + u * np.tanh(wh @ i + r * (uh @ h) + bh)
        states.append(h)
    return states


def dien(net, row):
    [reader], q = net.readers, row.target
    interests = gru_states(reader.extractor, row.events, [1] * len(row.events))
    a = softmax(np.array([h @ w(reader.attention.weight) @ q for h in interests]))
    v = [0 * q, *gru_states(reader.evolver, interests, a)][-1]
    return head(net, row, v, v * q)


def bst(net, row, heads=8):
    [reader], tokens = net.readers, [*row.events, row.target]
    table = w(reader.positions.weight)
    back = [min(len(tokens) - 1 - t, len(table) - 1) for t in range(len(tokens))]
    e = np.array([join(token, table[steps]) for token, steps in zip(tokens, back, strict=True)])
    e *= np.sqrt(e.shape[1])
    for block in reader.blocks:
        parts = [
            np.split(e @ w(x.weight).T, heads, 1) for x in (block.query, block.key, block.value)
        ]
        attended = [
            np.array([softmax(k @ one / np.sqrt(len(one))) @ v for one in q])
            for q, k, v in zip(*parts, strict=True)
        ]
        multi_head = np.hstack(attended) @ w(block.merge.weight).T
        s = [run(block.attended_norm, x) for x in e + multi_head]
        e = np.array([run(block.fed_norm, x + run(block.feed, x)) for x in s])
    return head(net, row, e[-1])


def bst_deep(net, row):
    return bst(net, row, heads=5)


def sides(net, row):
    users = ["user_id", "age", "item_history", "category_history", "time"]
    items = ["item_id", "category", "tags", "item_by_category"]
    return (
        run(net.user.layers, join([row.of[name] for name in users], row.numbers[:1])),
        run(net.item.layers, join([row.of[name] for name in items], row.numbers[1:])),
    )


def cosine(q, d):
    return q @ d / np.linalg.norm(q) / np.linalg.norm(d)


def dssm(net, row):
    return np.exp(w(net.log_gamma)) * cosine(*sides(net, row)) + w(net.bias)


def dssm_in_batch(net, row):
    return [5 * cosine(*sides(net, row))]


def simple_multitask(net, row):
    return join([run(tower, row.x) for tower in net.heads])


def esmm(net, row):
    ctr, cvr = sigmoid(simple_multitask(net, row))
    p = np.array([ctr, ctr * cvr])
    return np.log(p / (1 - p))


def mix(gate, x, outputs):
    return softmax(w(gate.linear.weight) @ x) @ np.array(outputs)


def each(experts, x):
    firsts = np.split(run(experts.first, x), len(experts.rest))
    return [run(rest, first) for rest, first in zip(experts.rest, firsts, strict=True)]


def mmoe(net, row):
    f = each(net.experts, row.x)
    return join([run(h, mix(g, row.x, f)) for h, g in zip(net.heads, net.gates, strict=True)])


mmoe_deep = mmoe


def ple(net, row):
    x, shared_x = [row.x] * len(net.schema.tasks), row.x
    for level in net.levels:
        own = [each(experts, x[k]) for k, experts in enumerate(level.own)]
        shared = each(level.shared, shared_x)
        x = [mix(gate, x[k], own[k] + shared) for k, gate in enumerate(level.gates)]
        if level is not net.levels[-1]:
            shared_x = mix(level.shared_gate, shared_x, [*itertools.chain(*own), *shared])
    return join([run(tower, x[k]) for k, tower in enumerate(net.heads)])


def dbmtl(net, row):
    click, buy = (run(tower, run(net.shared, row.x)) for tower in net.specific)
    first, second = net.relations
    related = [run(first, click), run(second, join(buy, run(first, click)))]
    return join([run(output, r) for output, r in zip(net.heads, related, strict=True)])


def case(name, tasks=None):
    net = randomised(recommender(VARIANTS[name], tasks=tasks).net)
    inputs = random_inputs(net.schema)
    return net, inputs, list(rows_of(net, inputs))


@pytest.mark.parametrize("name", [name for name in VARIANTS if not name.startswith("own")])
def test_a_model_follows_its_papers_equations(name):
    net, inputs, rows = case(name)
    expected = np.array([globals()[name.replace("-", "_")](net, row) for row in rows])
    assert expected.std(0).min() > 0.01
    np.testing.assert_allclose(w(net._logits(net(inputs))), expected, atol=1e-4, rtol=1e-4)


def test_deepfm_for_one_label_has_the_plain_inner_products():
    net, inputs, rows = case("deepfm", [Task("click")])
    np.testing.assert_allclose(w(net(inputs)), [deepfm(net, row) for row in rows], atol=1e-4)


LABELS = np.array([[1, 1], [0, 0], [1, 0], [0, 1], [1, 0]], np.float32)


def cross_entropy(p, y):
    return -(y * np.log(p) + (1 - y) * np.log(1 - p))


def test_the_loss_is_cross_entropy_or_squared_error_in_standard_deviations():
    net, inputs, _ = case("mmoe", [Task("click"), Task("watch", regression=True, mean=9, std=2)])
    labels = np.array([[1, 5], [0, 12], [1, 9], [0, 0], [1, 30]], np.float32)
    p, value = w(net._scores(inputs)).T
    expected = np.mean([cross_entropy(p, labels[:, 0]), ((value - labels[:, 1]) / 2) ** 2])
    assert net.loss(net(inputs), torch.tensor(labels)).item() == pytest.approx(expected, rel=1e-5)


def test_esmm_has_both_losses_over_the_entire_space():
    net, inputs, rows = case("esmm")
    ctr, cvr = sigmoid(np.array([simple_multitask(net, row) for row in rows])).T
    y, z = LABELS.T
    expected = np.mean([cross_entropy(ctr, y), cross_entropy(ctr * cvr, y * z)])
    assert net.loss(net(inputs), torch.tensor(LABELS)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [0.1, 10, 1000])
def test_esmms_joint_probability_never_exceeds_its_click_probability(scale):
    net = randomised(recommender({"name": "esmm"}).net)
    inputs = random_inputs(net.schema, [0] * 5000)
    outputs = net(inputs._replace(embeddings=scale * inputs.embeddings))
    click, joint = net._activate(outputs).T
    assert (joint <= click).all()
    net.loss(outputs, torch.ones(5000, 2)).backward()
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())


def test_in_batch_negatives_are_a_softmax_over_the_batchs_items():
    net, inputs, rows = case("dssm-in_batch")
    users, items = zip(*(sides(net, row) for row in rows), strict=True)
    p = [softmax(np.array([5 * cosine(q, d) for d in items]))[i] for i, q in enumerate(users)]
    loss = net.loss(net(inputs), torch.tensor(LABELS[:, :1]))
    assert loss.item() == pytest.approx(np.mean(-LABELS[:, 0] * np.log(p)), rel=1e-5)


def test_dien_adds_the_loss_of_telling_the_next_event_from_another():
    net, inputs, rows = case("dien")
    [reader], events = net.readers, [event for row in rows for event in row.events]
    auxiliary, start = [], 0
    for row in rows:
        h = gru_states(reader.extractor, row.events, [1] * len(row.events))
        terms = [
            cross_entropy(sigmoid(h[t - 1] @ row.events[t]), 1)
            + cross_entropy(
                sigmoid(h[t - 1] @ events[(start + t + len(events) // 2) % len(events)]), 0
            )
            for t in range(1, len(h))
        ]
        auxiliary.append(np.mean(terms or [0]))
        start += len(h)
    expected = cross_entropy(w(net._scores(inputs)), LABELS).mean() + np.mean(auxiliary)
    assert net.loss(net(inputs), torch.tensor(LABELS)).item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("p", [0, 0.3, 0.9])
def test_dropout_drops_its_share_of_every_column_and_keeps_the_mean(p):
    torch.manual_seed(0)
    x = torch.ones(200_001, 4)
    y = Dropout(p)(x)
    assert (y == 0).float().mean(0).tolist() == pytest.approx([p] * 4, abs=0.005)
    assert y.mean().item() == pytest.approx(1, abs=0.02)
    assert Dropout(p)(x[:3, :3]).shape == (3, 3)
    assert Dropout(p).eval()(x) is x
