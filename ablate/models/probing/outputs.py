"""From whatever a classifier returns to one tensor of logits."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from ablate.errors import InputError
from ablate.models.kernel_switch import kernels_allowed
from ablate.models.probing.roles import AutogradGraph, Roles, inputs_of

Path = tuple[Any, ...]  # keys, positions and attributes' names
MAX_NESTING = 3
# What may follow a sigmoid and leave a probability.
AFTER_SIGMOID = re.compile(
    r"(View|UnsafeView|Reshape\w*|Squeeze|Unsqueeze|Permute|Transpose|Select|Slice|Clone|ToCopy|Alias|Clamp"
    r"|Mean|Amax|Max|\w*Pool\w*)Backward"
)


def tensors_in(output: Any, path: Path = ()) -> dict[Path, Tensor]:
    if isinstance(output, Tensor):
        return {path: output}
    if isinstance(output, list | tuple):
        parts = dict(zip(getattr(output, "_fields", range(len(output))), output, strict=True))
    else:
        parts = dict(output) if isinstance(output, Mapping) else getattr(output, "__dict__", {})
        parts = parts or {"logits": getattr(output, "logits", None)}
    inner = [tensors_in(part, (*path, key)) for key, part in parts.items() if len(path) < MAX_NESTING]
    return {place: tensor for found in inner for place, tensor in found.items()}


def _part(output: Any, key: Any) -> Any:
    return output[key] if isinstance(output, Mapping) or isinstance(key, int) else getattr(output, key)


def _spelt(path: Path) -> str:
    return "output" + "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)


def class_scores(output: Any, batch: int, classes: int) -> dict[Path, Tensor]:
    """The tensors that may be the logits. Raises InputError if there is none."""
    wanted, tensors = [batch, classes], tensors_in(output)
    named = {path: tensor for path, tensor in tensors.items() if path[-1:] == ("logits",)}
    sides = [side for side in wanted if side != 1]
    found = {p: t for p, t in tensors.items() if t.is_floating_point() and [n for n in t.shape if n != 1] == sides}
    if found and (not named or named.keys() & found.keys()):
        return {path: found[path] for path in named if path in found} | found
    if not tensors:
        raise InputError(f"it returns {type(output).__name__}, which holds no tensor of logits")
    shapes = [list(tensor.shape) for tensor in (named or tensors).values()]
    hint = "; take `num_classes`, or set the classes under `model.args`" if [batch] in (s[:-1] for s in shapes) else ""
    listed = " and ".join(map(str, shapes[:4]))
    raise InputError(f"it returns the shape {listed}, and not [batch, classes], {wanted}{hint}")


@dataclass(frozen=True)
class LogitsSource:
    """Where a network's scores are in one mode, and what they are."""

    paths: tuple[Path, ...] = ((),)  # several are averaged, as a distilled network's two heads are
    ends_in: str | None = None  # `softmax` or `sigmoid`

    def logits(self, output: Any, classes: int) -> Tensor:
        parts = [reduce(_part, path, output).reshape(-1, classes) for path in self.paths]
        scores = parts[0] if len(parts) == 1 else torch.stack(parts).mean(0)
        if not self.ends_in:
            return scores
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = scores.clamp(min=1e-30).log()
        return logits if self.ends_in == "softmax" else logits - (1 - scores).clamp(min=1e-8).log()


@dataclass(frozen=True)
class AsLogits:
    """A forward hook, which leaves the network's class and the names of its weights as they are."""

    classes: int
    training: LogitsSource
    scoring: LogitsSource

    def __call__(self, net: nn.Module, inputs: Any, output: Any) -> Tensor:
        return (self.training if net.training else self.scoring).logits(output, self.classes)

    def unconverted(self) -> "AsLogits":
        return AsLogits(self.classes, replace(self.training, ends_in=None), replace(self.scoring, ends_in=None))


def take_logits_hook(net: nn.Module) -> AsLogits | None:
    """Removes it, so that the network returns what its own code does."""
    for key, hook in net._forward_hooks.items():
        if isinstance(hook, AsLogits):
            del net._forward_hooks[key]
            return hook
    return None


@dataclass(frozen=True)
class Inspection:
    """What a pass in each mode shows."""

    hook: AsLogits
    roles: Roles
    unused: tuple[str, ...]  # outputs
    is_plain: bool  # it returns one tensor of [batch, classes] in both modes

    def attach(self, net: nn.Module, converts: bool) -> None:
        hook = self.hook if converts else self.hook.unconverted()
        is_needed = not self.is_plain or hook != hook.unconverted()
        if is_needed and hook not in net._forward_hooks.values():  # a factory may return one network every time
            nn.Module.register_forward_hook(net, hook)  # a scripted module's own method refuses

    def remarks(self, converts: bool) -> Iterator[str]:
        training, scoring = self.hook.training, self.hook.scoring
        if last := training.ends_in or scoring.ends_in:
            inverse = "logarithms" if last == "softmax" else "log-odds"
            if converts:
                yield f"ends in a {last}, so the {inverse} of its probabilities serve as its logits."
            else:
                yield f"ends in a {last}, and `model.output: logits` takes its probabilities for logits."
        if self.unused:
            used = " and ".join(map(_spelt, training.paths))
            others = ", ".join(self.unused[:6])
            yield f"is trained on its {used}. Its other outputs are not used: {others}. A `train.loss` may take them."


def _last_step(scores: Tensor) -> str | None:
    """A softmax is known by its values, however it is written."""
    node: Any = scores.grad_fn
    while node and AFTER_SIGMOID.match(node.name()):
        node = inputs_of(node)[0]
    if node and node.name().startswith("Sigmoid"):
        return "sigmoid"
    if scores.is_meta or (rows := scores.detach().double().flatten(1)).shape[1] == 1 or not rows.min() >= 0:
        return None
    return "softmax" if (rows.sum(1) - 1).abs().max() < 1e-3 else None


@contextmanager
def _traceable(net: nn.Module) -> Iterator[None]:
    """A factory may return a network that its caller still holds, so all is put back."""
    frozen = [p for p in net.parameters() if p.is_floating_point() and not p.requires_grad]
    buffers, modes = {b: b.clone() for b in net.buffers()}, {layer: layer.training for layer in net.modules()}
    try:
        for parameter in frozen:
            parameter.requires_grad_()
        with kernels_allowed(False):
            yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)
        for buffer, values in buffers.items():
            buffer.data = values
        for layer, mode in modes.items():
            layer.training = mode


class _ForwardPass:
    def __init__(self, net: nn.Module, images: Tensor, classes: int) -> None:
        output = net(images + 0)
        self.paths, self.scores = list(tensors_in(output)), class_scores(output, len(images), classes)
        self.is_plain = isinstance(output, Tensor) and output.ndim == 2
        self.graph = AutogradGraph(net, images, self.scores.values())
        self.heads = {path: self.graph.head(scores, classes) for path, scores in self.scores.items()}

    def main(self) -> Path:
        """The first, unless it is a later one's features. An auxiliary head that comes first cannot be told apart."""
        reached = {path: self.graph.reached(scores) for path, scores in self.scores.items()}
        first, deepest = next(iter(reached)), max(reached, key=lambda path: len(reached[path]))
        if first == deepest or first[-1] == "logits":
            return first
        if reached[first] < reached[deepest]:
            return deepest
        raise InputError(
            f"both its {_spelt(first)} and its {_spelt(deepest)} may be the logits. "
            'Return them alone in eval mode, or in a dict under "logits"'
        )

    def made_by(self, head: set[str]) -> list[Path]:
        """One output for each part of that head."""
        within = {frozenset(own): path for path, own in reversed(self.heads.items()) if own and own <= head}
        return [within[frozenset(head)]] if frozenset(head) in within else list(within.values())[::-1]

    def output(self, paths: list[Path]) -> LogitsSource:
        return LogitsSource(tuple(paths), _last_step(self.scores[paths[0]]))


def inspect_network(net: nn.Module, images: Tensor, classes: int) -> Inspection:
    """`images` are two or more. Training uses the outputs of the head that is scored, wherever they are."""
    with _traceable(net):
        scoring = training = _ForwardPass(net.eval(), images.requires_grad_(), classes)
        with suppress(Exception):  # it may still be scored, and `dry_run` names the fault
            training = _ForwardPass(net.train(), images, classes)
        main = scoring.main()
        squeezes = () in scoring.scores and net.eval()(images[:1] + 0).ndim != 2
        trained = training.made_by(scoring.heads[main]) or [training.main()]
    heads = {name for each in (scoring, training) for head in each.heads.values() for name in head}
    heads -= scoring.graph.reached(scoring.scores[main]) - scoring.heads[main]  # features as wide as the classes
    return Inspection(
        AsLogits(classes, training.output(trained), scoring.output([main])),
        Roles(scoring.graph.as_layers(heads), scoring.graph.tables | training.graph.tables),
        tuple(_spelt(path) for path in training.paths if path not in trained),
        scoring.is_plain and training.is_plain and not squeezes,
    )
