"""Whichever columns are shared, a network gives what its file does when it is run as it is."""

import itertools

import numpy as np
import onnx
import onnx.parser
import pytest

import longtail as lt
from longtail._core import serving as core
from longtail.bundle.layout import (
    Layout,
    Lengths,
    LookupSpec,
    NetworkSpec,
    Numbers,
    Output,
    TensorSource,
    Vectors,
)
from longtail.bundle.rows import Rows, encode, shape_for
from longtail.bundle.writer import Writer
from longtail.data.features import FeatureSpec, Id, IdList, Vector
from longtail.errors import LongtailWarning
from longtail.serving.dense import networks
from longtail.serving.sessions import OnnxSession

DIM, ROWS = 32, 7
FLAT = "f = Flatten(e)  x = Concat <axis = 1> (f, n)"
FUNCTIONS = """h = Gemm <transB = 1> (x, w, b)  a = Abs(b)
    g = BatchNormalization <epsilon = 0.5> (h, b, b, b, a)  r = Sigmoid(g)  p = Pow(r, b)
    q = Sub(b, p)  t = ReduceSum(r, last)  j = Div(q, t)  z = MatMul(j, o)  y = Mul(t, z)"""
WEIGHTS = {
    "w": (70, 3 * DIM + 2),
    "b": (70,),
    "v": (3, 3 * DIM + 2),
    "m": (DIM, 130),
    "k": (3 * DIM + 2,),
    "d": (DIM,),
    "u": (80, 2 * DIM),
    "o": (70, 2),
}
INTEGERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "picks": [2, 0, 0], "s0": 0, "s1": 1}
# Where `own` is true, the first number of a row of `y` depends on the feature `a` alone.
GRAPHS = {
    "a layer": (False, f"{FLAT}  h = Gemm <transB = 1> (x, w, b)  y = Relu(h)"),
    "a small layer": (False, f"{FLAT}  y = Gemm <transB = 1> (x, v)"),
    "a scaled layer": (False, f"{FLAT}  y = Gemm <transB = 1, alpha = 0.5> (x, w, b)"),
    "functions after a layer": (False, f"{FLAT}  {FUNCTIONS}"),
    "a layer that is read twice": (
        False,
        f"{FLAT}  t = Transpose(w)  h = MatMul(x, t)  r = Relu(h)  y = Add(h, r)",
    ),
    "a layer on two pairs": (
        False,
        """p, q, r = Split <axis = 1, num_outputs = 3> (e)  pf = Flatten(p)  pt = Tanh(pf)
        qf = Flatten(q)  rf = Flatten(r)  pq = Concat <axis = 1> (pt, qf)
        pr = Concat <axis = 1> (pt, rf)  g = Gemm <transB = 1> (pq, u)
        h = Gemm <transB = 1> (pr, u)  y = Mul(g, h)""",
    ),
    "a batch norm": (True, f"{FLAT}  a = Abs(k)  y = BatchNormalization(x, k, k, k, a)"),
    "a gate": (True, f"{FLAT}  g = Mul(x, k)  h = Sigmoid(g)  y = Mul(h, x)"),
    "a cross": (False, f"{FLAT}  g = Mul(x, k)  h = ReduceSum(g, one)  y = Mul(x, h)"),
    "sums": (False, "q = Mul(e, e)  g = ReduceSum(q, one)  h = ReduceMean(e, one)  y = Sub(g, h)"),
    "a mean of all": (False, "both = Concat <axis = 0> (one, two)  y = ReduceMean(e, both)"),
    "the largest": (False, "y = ReduceMax(e, one)"),
    "norms": (True, "g = LayerNormalization(e, d, d)  h = Softmax(g)  y = ReduceL2(h, last)"),
    "a softmax across": (False, "y = Softmax <axis = 1> (e)"),
    "a layer on each field": (True, "y = MatMul(e, m)"),
    "pairs": (True, "t = Transpose <perm = [0, 2, 1]> (e)  y = MatMul(e, t)"),
    "moves": (
        True,
        """g = Gather <axis = 1> (e, picks)  h = Slice(g, one, two, one)
        j = Concat <axis = 1> (h, g)  t = Transpose <perm = [0, 2, 1]> (j)  y = Tanh(t)""",
    ),
    "zeros for each row": (
        True,
        """rows = Shape <end = 1> (n)  size = Concat <axis = 0> (rows, two)
        z = ConstantOfShape(size)  f = Flatten(e)  y = Concat <axis = 1> (f, z)""",
    ),
    "a layer on learned queries": (
        False,
        """rows = Shape <end = 1> (n)  rest = Constant <value_ints = [2, 32]> ()
        size = Concat <axis = 0> (rows, rest)  z = Expand(d, size)  q = MatMul(z, m)
        h = MatMul(s, m)  t = Transpose <perm = [0, 2, 1]> (h)  r = MatMul(q, t)
        g = ReduceSum(r, last)  f = Flatten(g)  y = Add(f, n)""",
    ),
    "a layer on a constant for each row": (
        False,
        """rows = Shape <end = 1> (n)  rest = Constant <value_ints = [66]> ()
        size = Concat <axis = 0> (rows, rest)  z = ConstantOfShape <value = float[1] {0.5}> (size)
        q = Gather <axis = 1> (e, s1)  x = Concat <axis = 1> (q, z)
        y = Gemm <transB = 1> (x, w, b)""",
    ),
    "attention": (
        False,
        """q = Slice(e, one, two, one)  size = Shape(s)  qs = Expand(q, size)  p = Mul(s, qs)
        h = MatMul(p, m)  r = ReduceSum(h, last)  t = Transpose <perm = [0, 2, 1]> (r)
        y = MatMul(t, s)""",
    ),
    "a layer on joined sequences": (
        False,
        """q = Slice(e, one, two, one)  p = Mul(s, q)  j = Concat <axis = 2> (p, s)
        t = Transpose(u)  h = MatMul(j, t)  r = Tanh(h)  y = ReduceSum(r, one)""",
    ),
    "the rows' positions": (
        False,
        """size = Shape(s)  rows = Gather(size, s0)  longest = Gather(size, s1)
        each = Range(s0, rows, s1)  starts = Mul(each, longest)  back = Sub(lengths, s1)
        ends = Max(back, s0)  places = Add(starts, ends)  all = Flatten <axis = 2> (s)
        newest = Gather(all, places)  q = Gather <axis = 1> (e, s1)  y = Mul(newest, q)""",
    ),
    "the longest length": (
        False,
        """most = ReduceMax(lengths)  cut = Slice(s, zero, most, one)  t = ReduceSum(cut, one)
        y = Add(e, t)""",
    ),
    "sequences in one list of positions": (
        False,
        """q = Slice(e, one, two, one)  size = Shape(s)  qs = Expand(q, size)
        p = Flatten <axis = 2> (qs)  g = Flatten <axis = 2> (s)  j = Concat <axis = 1> (g, p)
        h = Gemm <transB = 1> (j, u)  r = ReduceMax(h, one)  outer = Shape <end = 2> (s)
        y = Reshape(r, outer)""",
    ),
    "a loop": (
        False,
        """q = Gather <axis = 1> (e, s1)  first = Gather <axis = 1> (e, s0)
        y = Scan <num_scan_inputs = 1, scan_input_axes = [1], body = step (float[B, D] h,
            float[B, D] x) => (float[B, D] next) { g = Mul(x, q)  j = Add(g, h)  next = Mul(j, d) }>
            (first, s)""",
    ),
    "a list of tensors": (
        False,
        f"""parts = SplitToSequence <axis = 1> (n)  {FLAT}  h = Gemm <transB = 1> (x, w, b)
        more = SequenceInsert(parts, h)  y = ConcatFromSequence <axis = 1> (more)""",
    ),
}


def network(body, seed=0):
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        net (float[B, 3, {DIM}] e, float[B, 2] n, float[B, L, {DIM}] s, int64[B] lengths)
            => (float[B, N] out, float[B, 1] head) {{
            {body}
            out = Flatten(y)
            head = Slice(out, zero, one, one)
        }}""")
    random = np.random.default_rng(seed)
    arrays = {name: random.normal(0, 0.2, dims).astype("f4") for name, dims in WEIGHTS.items()}
    for name, array in (arrays | INTEGERS).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(array), name))
    return model.SerializeToString()


def write(writer, file, dense="float32"):
    """Adds a version, which is a delta if it can be."""
    a, b, c, s = (LookupSpec(feature=name, sources=[TensorSource(table=0)]) for name in "abcs")
    tensors = {
        "e": Vectors(lookups=[a, b, c], shape=[3, DIM]),
        "n": Numbers(features=["p", "q"], shape=[2]),
        "s": Vectors(lookups=[s], shape=[DIM], length="longest"),
        "lengths": Lengths(feature="s"),
    }
    features = dict.fromkeys("abc", Id()) | dict.fromkeys("pq", Vector(size=1)) | {"s": IdList()}
    layout = Layout(
        spec=FeatureSpec(features=features),
        tables=[shape := shape_for("ids", DIM, None)],
        networks=[NetworkSpec(tensors=tensors, gives=["out", "head"])],
        outputs={"out": Output(tensor="out", size=1), "head": Output(tensor="head", column=0)},
        dense=dense,
    )
    vectors = np.random.default_rng(0).normal(0, 0.5, (20, DIM)).astype("f4")
    writer.write(layout, [file], lambda: [Rows(0, np.arange(20), encode(shape, vectors))], list)
    return writer.bundle


def request(shared):
    """Columns of which some have one value, and the same written out in full."""
    random = np.random.default_rng(1)
    columns = {name: random.integers(0, 24, ROWS).tolist() for name in "abc"}
    columns |= {name: random.normal(size=ROWS).tolist() for name in "pq"}
    columns["s"] = [random.integers(0, 24, n).tolist() for n in (3, 0, 9, 1, 2, 5, 4)]
    short = {name: cells[:1] if name in shared else cells for name, cells in columns.items()}
    return short, {name: cells * (ROWS // len(cells)) for name, cells in short.items()}


def plainly(predictor, file, columns):
    tensors = predictor._follower.current.prepare(columns).tensors
    return OnnxSession(file, ["out"]).run(tensors)[0]


@pytest.mark.parametrize("name", GRAPHS)
def test_sharing_changes_no_output(name, tmp_path):
    own, body = GRAPHS[name]
    write(Writer(tmp_path), file := network(body))
    predictor = lt.Predictor(tmp_path)
    for shared in ["", "a", "s", "bq", "acps", "abcs", "abcpq"]:
        short, full = request(shared)
        expected = plainly(predictor, file, full)
        np.testing.assert_allclose(predictor.predict(short)["out"], expected, atol=1e-5, rtol=1e-5)
    version = predictor._follower.current
    version.run([job := version.prepare(request("a")[0])])
    assert len(job.tensors["head"]) == (1 if own else ROWS)


def test_a_network_that_cannot_be_divided_runs_whole_and_says_so(tmp_path):
    write(Writer(tmp_path), file := network("h = Cast <to = 16> (e)  y = Cast <to = 1> (h)"))
    predictor, (short, full) = lt.Predictor(tmp_path), request("a")
    with pytest.warns(LongtailWarning, match="runs in full for each row"):
        found = predictor.predict(short)["out"]
    np.testing.assert_array_equal(found, plainly(predictor, file, full))


def test_a_layer_multiplies_shared_columns_once(tmp_path):
    write(Writer(tmp_path), network(GRAPHS["a layer"][1]))
    version = lt.Predictor(tmp_path)._follower.current
    job = version.prepare(request("acpq")[0])
    (products, _) = version.networks._programs(job.sharing).request.stages
    shapes = [job.tensors[node.input[0]].shape for node in products.nodes]
    assert shapes == [(1, 2 * DIM), (1, 2), (ROWS, DIM)]


def test_simple_nodes_after_a_layer_stay_in_the_core(tmp_path):
    write(Writer(tmp_path), network(GRAPHS["functions after a layer"][1]))
    version = lt.Predictor(tmp_path)._follower.current
    job = version.prepare(request("acpq")[0])
    (_, rest) = version.networks._programs(job.sharing).request.stages
    assert {node.op_type for node in rest.nodes} == {"Constant", "Flatten", "Slice"}


def test_a_delta_brings_its_own_weights_and_may_bring_another_graph(tmp_path):
    writer, (short, full) = Writer(tmp_path), request("ap")
    write(writer, network(GRAPHS["a layer"][1]))
    predictor = lt.Predictor(tmp_path)
    for seed, name in enumerate(["a layer", "a small layer", "a small layer", "a gate"], 1):
        predictor.predict(short)
        file = network(GRAPHS[name][1], seed)
        assert write(writer, file).newest().parent
        assert predictor.refresh()
        expected = plainly(predictor, file, full)
        np.testing.assert_allclose(predictor.predict(short)["out"], expected, atol=1e-5)


def test_only_so_many_kinds_of_request_keep_their_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(networks, "_MOST_KINDS", 3)
    write(Writer(tmp_path), file := network(GRAPHS["a layer"][1]))
    predictor = lt.Predictor(tmp_path)
    for short, full in 2 * list(map(request, itertools.combinations("abcp", 2))):
        expected = plainly(predictor, file, full)
        np.testing.assert_allclose(predictor.predict(short)["out"], expected, atol=1e-5)
    assert len(predictor._follower.current.networks._bound) == 3


@pytest.mark.parametrize("dense", ["bfloat16", "int8"])
def test_rounded_layers_are_close_and_on_other_cpus_exact(dense, isa, tmp_path):
    write(Writer(tmp_path), file := network(GRAPHS["a layer"][1]), dense)
    predictor, able = lt.Predictor(tmp_path), core.has_products(core.Precision[dense])
    for short, full in map(request, ["", "ap"]):
        gap = abs(predictor.predict(short)["out"] - plainly(predictor, file, full)).max()
        assert 1e-4 < gap < 0.05 if able else gap < 1e-5
