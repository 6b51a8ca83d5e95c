"""A user's own network, named as `package.module:Class`."""

import inspect
import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import ConfigDict
from torch import Tensor, nn

from longtail.data.features import FeatureSpec
from longtail.errors import InvalidTypeError, InvalidValueError
from longtail.models.base import NetOptions, Network, Wants
from longtail.models.importing import import_model_module
from longtail.models.schema import Inputs, Schema, Task
from longtail.wording import suggest

_NAME = re.compile(r"[^\W\d]\w*(\.[^\W\d]\w*)*:[^\W\d]\w*")


class CustomOptions(NetOptions):
    """The class is called with a `Schema`, and with the section's other keys as keywords.

    It gets first-order weights if its attribute `uses_wide` is true. The features whose `pooling`
    is `sequence` come as sequences if `uses_sequences` is true, and mean-pooled otherwise.
    """

    model_config = ConfigDict(extra="allow")

    def resolved(self, spec: FeatureSpec, tasks: Sequence[Task]) -> Self:
        signature = inspect.signature(self._network_class())
        try:
            signature.bind(None, **self._arguments)
        except TypeError as error:
            known = list(signature.parameters)[1:]
            unknown = [key for key in self._arguments if key not in known]
            hint = suggest(unknown[0], known) if unknown and known else None
            raise InvalidValueError(
                f"{self.name} cannot be called with a schema and the keys of [model]: {error}; "
                + (hint or "its __init__ must take the schema, then those keys as keywords")
            ) from None
        return self

    def wants(self, spec: FeatureSpec) -> Wants:
        kind = self._network_class()
        sequences = list(spec.sequences) if getattr(kind, "uses_sequences", False) else []
        wide = spec.keyed if getattr(kind, "uses_wide", False) else ()
        return Wants([name for name in spec.keyed if name not in sequences], wide, sequences)

    def build(self, schema: Schema) -> Network:
        made = self._network_class()(schema, **self._arguments)
        if next(made.parameters(), None) is None:
            raise InvalidValueError(f"{self.name} has no parameters; give it at least one layer")
        net = made if isinstance(made, Network) else _Adopted(schema, made)
        net.register_forward_hook(self._check_outputs)
        return net

    @property
    def _arguments(self) -> dict[str, Any]:
        return self.model_extra or {}

    def _check_outputs(self, net: Network, arguments: tuple[Inputs], outputs: Any) -> None:
        logits = outputs[0] if isinstance(outputs, tuple) and outputs else outputs
        wanted = (arguments[0].numbers.shape[0], len(net.schema.tasks))
        if not isinstance(logits, Tensor) or logits.shape != wanted:
            got = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
            raise InvalidValueError(
                f"{self.name} returned {got}; its forward must return logits of shape {wanted}, "
                "a row for each input row and a column for each label"
            )

    def _network_class(self) -> type[nn.Module]:
        if not _NAME.fullmatch(self.name) or ".py:" in self.name:
            raise InvalidValueError(
                f"model.name cannot be {self.name!r}; name your own model as module:Class, such as "
                "my_package.models:MyModel, with no folder and no .py"
            )
        path, _, name = self.name.partition(":")
        module = import_model_module(self.name)
        classes = [key for key, value in vars(module).items() if _is_network(value)]
        if not hasattr(module, name):
            hint = suggest(name, classes) if classes else "it defines no torch.nn.Module"
            raise InvalidValueError(f"the module {path!r} has no {name!r}; {hint}")
        kind: type[nn.Module] = getattr(module, name)
        if not _is_network(kind):
            raise InvalidTypeError(f"{self.name} must be a subclass of torch.nn.Module")
        return kind


class _Adopted(Network):
    """Gives a plain module the usual loss and scores."""

    def __init__(self, schema: Schema, module: nn.Module) -> None:
        super().__init__(schema)
        self.own = module

    def forward(self, inputs: Inputs) -> Any:
        return self.own(inputs)


def _is_network(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, nn.Module)
