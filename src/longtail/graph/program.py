"""Turns a graph into a Python function, `run(take, inputs)`, that writes to planned buffers."""

import functools
import keyword
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node

from longtail.graph.kernels import keywords, writer
from longtail.graph.liveness import Buffer, results_of
from longtail.graph.nodes import calls, expression, value
from longtail.torch_internals import OpOverload, size_as_python


class Program:
    """`run` empties its list of inputs, so that each is freed after its last use.

    Attributes:
        source: the text of `run`.
    """

    def __init__(self, module: GraphModule, places: Mapping[Node, list[Buffer | Node]]) -> None:
        self._module, self._places = module, places
        self._scope: dict[str, Any] = {"math": math, "torch": torch}
        self._constants: dict[int, str] = {}
        self._symbols: set[Any] = set()
        self._lines: list[str] = []
        self._write(list(module.graph.nodes))
        self.source = "\n    ".join(["def run(take, inputs):", *self._lines])
        exec(compile(self.source, "<longtail.compile>", "exec"), self._scope)
        self.run = self._scope["run"]
        del self._module, self._places

    def _write(self, nodes: list[Node]) -> None:
        inputs = [node for node in nodes if node.op == "placeholder"]
        self._lines += [f"{self._text(inputs)} = inputs", "inputs.clear()"]
        for node in sorted(inputs, key=lambda node: isinstance(value(node), torch.Tensor)):
            self._bind_symbols(node)
        last_user = {x: node for node in nodes for x in node.all_input_nodes}
        for node in nodes:
            if node.op == "output":
                self._lines.append(f"return {self._text(list(node.args[0]))}")  # type: ignore[arg-type]
            elif node.op != "placeholder":
                done = [self._text(x) for x in node.all_input_nodes if last_user[x] is node]
                freed = f"; del {', '.join(done)}" if done else ""
                self._lines.append(f"{self._text(node)} = {self._statement(node)}{freed}")
                self._bind_symbols(node)

    def _statement(self, node: Node) -> str:
        if node.op == "get_attr":
            path = str(node.target)
            return self._constant(functools.reduce(getattr, path.split("."), self._module), path)
        if node.op != "call_function":
            raise NotImplementedError(f"a captured graph holds {node.format_node()}")
        if calls(node, operator.getitem):
            return f"{self._text(node.args[0])}[{self._text(node.args[1])}]"
        target: Any = node.target
        name = getattr(target, "overloadpacket", target).__name__
        arguments = list(map(self._text, node.args))
        if node in self._places:
            function, named = writer(node), keywords(node)
        else:
            plain = type(target) is OpOverload
            function, named = target._op if plain else target, dict(node.kwargs)
        arguments += [self._keyword(key, x) for key, x in named.items()]
        if node in self._places:
            outs = ", ".join(map(self._out, self._places[node], results_of(node)))
            arguments.append(f"out={outs}" if torch.is_tensor(value(node)) else f"out=({outs},)")
        return f"{self._constant(function, name)}({', '.join(arguments)})"

    def _keyword(self, key: str, x: Any) -> str:
        text = self._text(x)
        return f"**{{{key!r}: {text}}}" if keyword.iskeyword(key) else f"{key}={text}"

    def _out(self, place: Buffer | Node, result: torch.Tensor) -> str:
        if isinstance(place, Node):
            return self._text(place)
        return (
            f"take({place.number}, {self._text((*result.shape,))}, {self._text(result.stride())})"
        )

    def _bind_symbols(self, node: Node) -> None:
        """Give a name to each symbolic size that this node is the first to show."""
        name, result = self._text(node), value(node)
        found = {name: result}
        if isinstance(result, torch.Tensor) and result.layout == torch.strided:
            found = {f"{name}.size({i})": size for i, size in enumerate(result.shape)}
            found |= {f"{name}.stride({i})": size for i, size in enumerate(result.stride())}
        for source, size in found.items():
            symbol = expression(size) if isinstance(size, torch.SymInt | torch.SymFloat) else None
            if getattr(symbol, "is_Symbol", False) and symbol not in self._symbols:
                self._symbols.add(symbol)
                self._lines.append(f"{symbol} = {source}")

    def _text(self, x: Any) -> str:
        if isinstance(x, Node):
            return f"_{x.name}"
        if isinstance(x, list):
            return f"[{', '.join(map(self._text, x))}]"
        if isinstance(x, tuple):
            return f"({', '.join(map(self._text, x))}{',' if len(x) == 1 else ''})"
        x = expression(x)
        if hasattr(x, "free_symbols"):
            if unknown := x.free_symbols - self._symbols:
                raise NotImplementedError(f"no tensor shows the size {unknown.pop()}")
            return size_as_python(x)
        if x is None or type(x) in (bool, int, str) or (type(x) is float and math.isfinite(x)):
            return repr(x)
        return self._constant(x, type(x).__name__)

    def _constant(self, x: object, name: str) -> str:
        if id(x) not in self._constants:
            stem = "".join(c if c.isalnum() else "_" for c in name).strip("_")
            self._constants[id(x)] = f"{stem}_{len(self._scope)}"
            self._scope[self._constants[id(x)]] = x
        return self._constants[id(x)]
