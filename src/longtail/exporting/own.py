"""`lt.export`: cuts a user's own model at its lookups, and writes it to a bundle."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from longtail.bundle import layout
from longtail.bundle.layout import Keys, Layout, Lengths, NetworkSpec, Numbers, Output, Vectors
from longtail.data.features import FeatureSpec
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.exporting.calls import Call, copied, intercepting, watch
from longtail.exporting.exporter import Cut, Exporter, evaluating
from longtail.exporting.precision import check_precision
from longtail.exporting.probes import probe
from longtail.exporting.roles import assign, raw_columns
from longtail.exporting.signature import Argument, Signature, Withheld
from longtail.exporting.tables import Tables
from longtail.files import PathLike
from longtail.nn.collection import EmbeddingBagCollection
from longtail.serving.feeding import Columns, Tensors
from longtail.table.discovery import unwrapped


def export(
    model: nn.Module,
    out: PathLike,
    *,
    features: Any,
    example: Any,
    outputs: str | Sequence[str],
    quantize: str | None = None,
    dense: str = "float32",
) -> int:
    """Adds a full version of `model` to the bundle `out`, and returns its number.

    The model is cut at its lookups, whose keys must come straight from arguments of `forward`.
    Nothing is written unless the bundle agrees with the model at two shapes that were not traced.

    Args:
        features: The arguments that carry raw columns, as a list of names, or a dict that maps
            each to a kind or to settings as in a run's `[features]`. A name may also be a key of a
            dict that is an argument, or a feature of an `lt.Jagged`. Numbers go in as they are.
            Or the `spec` of an `lt.Batches`, for a `forward` that takes its `bags` and `numbers`.
        example: Arguments for `forward`, as a tuple or a dict.
        outputs: A name for each column of the tensor that it returns, or for each tensor of its
            tuple, or some keys of its dict. They are served as they are: no sigmoid is added.
        quantize: "int8" or "float16", for the tables.
        dense: "bfloat16" or "int8", for large linear layers, on CPUs that have the instructions.
    """
    names = [outputs] if isinstance(outputs, str) else list(outputs)
    if not names or len(set(names)) != len(names) or not all(type(n) is str for n in names):
        raise InvalidValueError(f"outputs must be distinct names, not {outputs!r}")
    cut = _OwnCut(unwrapped(model), features, example, names)
    return Exporter(cut, out, quantize, dense).write().version


class _OwnCut(Cut):
    def __init__(self, model: nn.Module, features: Any, example: Any, names: list[str]) -> None:
        self.model, self.tables, self._names = model, Tables(model), names
        if any(weight.device.type != "cpu" for weight in model.parameters()):
            raise InvalidValueError("lt.export takes a model on the CPU; pass model.cpu()")
        self.signature = Signature(model, example)
        with evaluating(model):
            self.calls, returned = watch(model, self.signature)
        self._spec, read = assign(self.signature.arguments, self.calls, features)
        tensors = {f"lookup{i}": self._vectors(call, read[i]) for i, call in enumerate(self.calls)}
        fed = {one: _tensor(one, self._spec) for one in self.signature.arguments}
        self.dense = {one: tensor for one, tensor in fed.items() if tensor is not None}
        inputs = {f"input{i}": tensor for i, tensor in enumerate(self.dense.values())}
        outputs = _outputs(names, self.matrices(returned))
        gives = tuple(dict.fromkeys(output.tensor for output in outputs.values()))
        network = NetworkSpec(tensors={**tensors, **inputs}, gives=gives)
        tables = self.tables.shapes(None)
        self.layout = Layout(spec=self._spec, tables=tables, networks=(network,), outputs=outputs)
        self._check_padding()
        with evaluating(model):
            check_precision(list(self.dense), self._example_outputs)
        if columns := raw_columns(self._spec, self.signature.arguments):
            self.examples = [(columns, self._named(returned))]

    def modules(self) -> Sequence[nn.Module]:
        return [_Dense(self)]

    def probe(self, rows: int, longest: int) -> Columns:
        return probe(self.layout, self.tables, rows, longest, missing=False, full=self._unpadded())

    def _example_outputs(self, changed: Mapping[Argument, Any]) -> tuple[Tensor, ...]:
        call = self.signature.call
        return self.matrices(call(self.model, lambda one: changed.get(one, copied(one.example))))

    def _unpadded(self) -> set[str]:
        """Finds the features for which the model cannot be told that a list is shorter."""
        arguments = self.signature.arguments
        measured = {one.feature for one in arguments if one.role == "lengths"}
        bagged = {call.keys.feature for call in self.calls if len(call.shape) == 2}
        bare = {one.feature for one in arguments if one.role == "keys" and one.padding is None}
        return bare - (measured - bagged)

    def _check_padding(self) -> None:
        for call in self.calls:
            table, keys = getattr(call.module, "table", None), call.keys
            if (
                keys.feature in self._unpadded()
                and keys.shape > (1,)
                and table
                and table.contains([0])
            ):
                raise InvalidValueError(
                    f"{table} has a row for 0, which may pad {keys.name!r} in training, but a "
                    "bundle pads with zeros; give its lookup padding_key=0, or if its lists are "
                    "never padded, a padding_key that is no id"
                )

    def eager(self, columns: Columns) -> Tensors:
        batch = self._spec.encode(columns)
        returned = self.signature.call(
            self.model, lambda one: one.made_from(self._spec, columns, batch)
        )
        return self._named(returned)

    def _named(self, returned: Any) -> Tensors:
        gives = self.layout.networks[0].gives
        arrays = {
            name: one.numpy() for name, one in zip(gives, self.matrices(returned), strict=True)
        }
        return {
            name: arrays[one.tensor] if one.column is None else arrays[one.tensor][:, one.column]
            for name, one in self.layout.outputs.items()
        }

    def matrices(self, returned: Any) -> tuple[Tensor, ...]:
        """Converts what the model returned to (B, width) float32 tensors."""
        if isinstance(returned, Mapping):
            if lacking := [name for name in self._names if name not in returned]:
                raise InvalidValueError(f"forward returns {list(returned)}, and no {lacking[0]!r}")
            returned = [returned[name] for name in self._names]
        tensors = returned if isinstance(returned, list | tuple) else [returned]
        if not all(isinstance(one, Tensor) and one.ndim > 0 for one in tensors):
            raise InvalidTypeError("forward must return tensors that have a row for each sample")
        return tuple((one[:, None] if one.ndim == 1 else one.flatten(1)).float() for one in tensors)

    def _vectors(self, call: Call, feature: str) -> Vectors:
        module, pooler = call.module, call.pooler
        if isinstance(module, EmbeddingBagCollection):
            mode = pooler.mode
            modes = [mode] * len(module.tables) if isinstance(mode, str) else mode
            lookups = tuple(
                self.tables.lookup(name, table, pooling=one, weighted=one != "max")
                for (name, table), one in zip(module.tables.items(), modes, strict=True)
            )
            return Vectors(lookups=lookups, shape=call.shape[1:])
        lookup = self.tables.lookup(
            feature,
            module,
            pooling=pooler.mode,
            weighted=call.weights is not None or hasattr(module, "feature"),
            max_norm=pooler.max_norm,
            padding=pooler.padding,
        )
        length = call.keys.shape[0] if len(call.shape) == 3 else None
        return Vectors(lookups=(lookup,), shape=call.shape[-1:], length=length)


class _Dense(nn.Module):
    """The model, with each lookup answered by the next of its inputs."""

    def __init__(self, cut: _OwnCut) -> None:
        super().__init__()
        self.model, self._cut = cut.model, cut

    def forward(self, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        cut = self._cut
        answers = list(zip(cut.calls, inputs, strict=False))
        dense = dict(zip(cut.dense, inputs[len(answers) :], strict=True))

        def answer(path: str, module: nn.Module, *_: Any, **__: Any) -> Tensor:
            if not answers or answers[0][0].module is not module:
                raise InvalidValueError(f"forward does not always look up {path!r} at that point")
            return answers.pop(0)[1]

        def value(argument: Argument) -> Any:
            if argument.shape == (0,):  # The numbers of a spec that has none.
                return inputs[0].new_zeros((inputs[0].shape[0], 0), dtype=argument.example.dtype)
            if argument not in dense:
                return Withheld(argument.name)
            return argument.like_example(dense[argument].reshape(-1, *argument.shape))

        with intercepting(self.model, answer):
            return cut.matrices(cut.signature.call(self.model, value))


def _tensor(argument: Argument, spec: FeatureSpec) -> layout.Tensor | None:
    """Describes how the dense network gets an argument, if it has a row for each sample."""
    if argument.role == "all numbers":
        return Numbers(features=tuple(spec.numbers), shape=argument.shape) if spec.width else None
    if argument.digits:
        return argument.integers
    if argument.role == "numbers":
        return Numbers(features=(argument.feature,), shape=argument.shape)
    if argument.role == "keys":
        return Keys(feature=argument.feature, shape=argument.shape, padding=argument.padding or 0)
    return Lengths(feature=argument.feature) if argument.role == "lengths" else None


def _outputs(names: Sequence[str], matrices: Sequence[Tensor]) -> dict[str, Output]:
    widths = [matrix.shape[1] for matrix in matrices]
    if len(names) == len(widths):
        return {
            name: Output(tensor=f"output{i}", column=0)
            if width == 1
            else Output(tensor=f"output{i}", size=width)
            for i, (name, width) in enumerate(zip(names, widths, strict=True))
        }
    if widths == [len(names)]:
        return {name: Output(tensor="output0", column=i) for i, name in enumerate(names)}
    raise InvalidValueError(
        f"outputs has {len(names)} names, but forward returns tensors of widths {widths}; name "
        "each tensor, or each column of a single one"
    )
