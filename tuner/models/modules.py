"""A model as a tree of modules, under transformers' names, with the shapes of their weights."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")
# Parameters with several axes that no matrix product reads.
_ELEMENTWISE = re.compile(r".*(bias|scale)|A_log|D|time_mix_.*")


@dataclass(eq=False)
class Module:
    path: str
    kind: str = ""  # the name of its class
    weights: dict[str, Any] = field(default_factory=dict)  # shapes; a linear's is [n, k]
    attributes: dict[str, Any] = field(default_factory=dict)
    is_linear: bool = False
    children: dict[str, "Module"] = field(default_factory=dict)

    @classmethod
    def linear(cls, path: str, n: int, k: int) -> "Module":
        return cls(path, "Linear", {"weight": (n, k)}, is_linear=True)

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    @property
    def n(self) -> int:
        return int(self.weights["weight"][0])

    @property
    def k(self) -> int:
        return int(self.weights["weight"][1])

    @property
    def block(self) -> int | None:
        """The index of the transformer block that holds it."""
        return int(found[0]) if (found := _INDEX.search(self.path)) else None

    def size(self, *names: str) -> int:
        """The first of these attributes that is a positive integer, or 0."""
        values = map(self.attributes.get, names)
        return next((value for value in values if type(value) is int and value > 0), 0)

    def matrices(self) -> list[str]:
        """The names of its own weights that are multiplied or convolved with."""
        wide = (name for name, shape in self.weights.items() if len(shape) > 1)
        return [name for name in wide if not _ELEMENTWISE.fullmatch(name)]

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()

    def add_linear(self, name: str, n: int, k: int) -> None:
        self.children[name] = Module.linear(f"{self.path}.{name}", n, k)


def tree(modules: Iterable[Module]) -> Module:
    """Links modules by their paths, and gives the root. Parents that are not given are made."""
    by_path = {"": Module("")}

    def link(module: Module) -> Module:
        by_path[module.path] = module
        if module.path:
            parent = module.path.rpartition(".")[0]
            (by_path.get(parent) or link(Module(parent))).children[module.name] = module
        return module

    for module in modules:
        link(module)
    for module in by_path.values():
        _normalize(module)
    return by_path[""]


def in_every_block(path: str) -> str:
    """`layers.*.mlp` for `model.layers.3.mlp`."""
    return _INDEX.sub("*", path).removeprefix("model.")


def _normalize(module: Module) -> None:
    """Makes linears of routers that hold a bare matrix, and of wrappers around one linear."""
    inner = module.children.get("linear")
    if inner and inner.is_linear and len(module.children) == 1 and not module.matrices():
        module.weights, module.children, module.is_linear = inner.weights, {}, True
    elif module.name in ("gate", "router") and len(module.weights.get("weight", ())) == 2:
        module.is_linear = True
