"""A network's head and its position tables, read from autograd's graph: names and order of declaration can mislead."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Node = Any  # of autograd's graph
PRODUCT = re.compile(r"(Mm|Bmm|Mv|Addmm|Addmv|Addbmm|Baddbmm|Linear|\w*Convolution\w*)Backward")
LOOK_UP = re.compile(r"(Index|IndexSelect|Embedding|Gather|Take)Backward")
JOINING = re.compile(r"(Add|Sub|Cat|Stack|Where|IndexPut)Backward|.*CopySlices")
ATTRIBUTE = "_ablate_roles"


@dataclass(frozen=True)
class Roles:
    head: tuple[str, ...]  # layers, or single parameters of a layer that also holds others
    tables: frozenset[str] = frozenset()  # parameters that are added, joined or looked up, as positions and tokens are

    def head_parameters(self, net: nn.Module) -> set[Tensor]:
        prefixes = tuple(f"{name}." for name in self.head)
        return {parameter for name, parameter in net.named_parameters() if f"{name}.".startswith(prefixes)}


def roles_of(net: nn.Module) -> Roles:
    """As traced when it was built. Otherwise the head is the last declared layer with a matrix."""
    if traced := getattr(net, ATTRIBUTE, None):
        return traced
    owners = [layer for layer in net.modules() if any(p.ndim > 1 for p in layer.parameters(recurse=False))]
    last = {parameter for layer in owners[-1:] for parameter in layer.parameters(recurse=False)}
    return Roles(tuple(name for name, parameter in net.named_parameters() if parameter in last))


def inputs_of(node: Node) -> list[Node]:
    return [source for source, _ in node.next_functions if source is not None]


def _behind(outputs: Iterable[Tensor], sources: Callable[[Node], list[Node]] = inputs_of) -> list[Node]:
    """The nodes that lead to the outputs, each after its sources. A deep network would overflow a recursion."""
    order, seen = [], set()
    pending = [(output.grad_fn, False) for output in outputs if output.grad_fn]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            pending += [(node, True), *((source, False) for source in sources(node))]
    return order


def _adds(node: Node, place: int) -> bool:
    if node.name().startswith(("Addmm", "Baddbmm")):
        return place == 0
    return place == 3 if node.name().startswith("ScaledDotProduct") else bool(JOINING.match(node.name()))


class AutogradGraph:
    """One forward pass, in which the images and all parameters required gradients."""

    def __init__(self, net: nn.Module, images: Tensor, outputs: Iterable[Tensor]) -> None:
        self._parameters = dict(net.named_parameters())
        names = {parameter: name for name, parameter in self._parameters.items()}
        self._held: dict[Node, set[str]] = {}  # for a value that is made of parameters alone, with no product
        of_images: set[Node] = set()
        looked_up: set[str] = set()
        added: set[str] = set()
        multiplied: set[str] = set()
        for node in _behind(outputs):
            leaf, sources = getattr(node, "variable", None), inputs_of(node)
            if leaf is images or not of_images.isdisjoint(sources):
                of_images.add(node)
            if node in of_images or PRODUCT.match(node.name()):
                for place, (source, _) in enumerate(node.next_functions):
                    (added if _adds(node, place) else multiplied).update(self._held.get(source, ()))
            else:
                self._held[node] = {names[leaf]} if leaf in names else self._entering(node)
                if LOOK_UP.match(node.name()):
                    looked_up |= self._held[node]
        self.tables = frozenset(name for name in (added - multiplied) | looked_up if self._parameters[name].ndim > 1)

    def _entering(self, node: Node) -> set[str]:
        return {name for source in inputs_of(node) for name in self._held.get(source, ())}

    def reached(self, output: Tensor) -> set[str]:
        return {name for node in _behind([output]) for name in self._entering(node)}

    def head(self, logits: Tensor, classes: int) -> set[str]:
        """The last matrices on each way to the logits, with the biases and norms that follow them."""

        def is_matrix(name: str) -> bool:
            shape = self._parameters[name].shape
            are_prototypes = len(shape) > 1 and shape[-2] == classes and shape[-1] > 1  # only subtracted, as a table is
            return are_prototypes or (len(shape) > 1 and name not in self.tables)

        def sources(node: Node) -> list[Node]:
            return [] if any(map(is_matrix, self._entering(node))) else inputs_of(node)

        last = {name for node in _behind([logits], sources) for name in self._entering(node)}
        by_class = {name for name in last if classes in self._parameters[name].shape}  # a gate or a pooling is not
        return by_class if any(map(is_matrix, by_class)) else last

    def as_layers(self, names: set[str]) -> tuple[str, ...]:
        """Whole layers where they hold nothing else, so that their buffers go with them."""

        def widened(name: str) -> str:
            layer = name.rpartition(".")[0]
            held = {inner for inner in self._parameters if inner.startswith(f"{layer}.")}
            return layer if layer and held <= names else name

        return tuple(sorted(set(map(widened, names))))
