"""Reading a file of pretrained weights, and fitting them to a network of any family."""

import hashlib
import re
import sys
import zipfile
from _compat_pickle import IMPORT_MAPPING
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch._weights_only_unpickler import get_globals_in_pkl
from torch.nn.modules.batchnorm import _NormBase

from ablate import console
from ablate.errors import InputError
from ablate.formatting import listed
from ablate.study.study import HUB_NAME, OFF_HUB

StateDict = dict[str, Tensor]
Notify = Callable[[str], None]
FILE_NAMES = ("model.safetensors", "pytorch_model.bin")  # in a folder, or on the hub
# What scores, dates and settings are made of. They are read as blanks, and nothing of theirs is imported or called.
HARMLESS_TYPES = re.compile(
    r"numpy\.(_?core\.(multiarray|numeric)\.\w+|dtype|ndarray|(float|u?int)\d+|random\.[\w.]+)"
    r"|(pathlib|datetime|typing)\.[\w.]+|uuid\.UUID|decimal\.Decimal"
    r"|argparse\.Namespace|types\.SimpleNamespace|collections\.(defaultdict|deque)|copy_?reg\._reconstructor"
    r"|builtins\.(dict|list|tuple|int|float|str|bool|object|range|slice|frozenset)"
)
MAPPINGS = re.compile(r"(dict|CfgNode|Munch|Bunch|Box)$", re.IGNORECASE)
STANDARD_MODULES = {*sys.stdlib_module_names, *IMPORT_MAPPING}  # torch.save writes some under their Python 2 names
WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")  # of data parallelism, averaging, compiling
NOT_WEIGHTS = re.compile(r"optim|sched|scaler|callbacks|loops|rng", re.IGNORECASE)
EMA = re.compile(r"(?<![a-zA-Z])(ema|EMA|Ema)(?![a-z])|(?<=[a-z])(Ema|EMA)")
USUAL_KEYS = ("model", "state_dict", "model_state_dict")
MAX_NESTING = 4


class _Blank:
    """Takes the place of a value or object that is no tensor."""

    def __new__(cls, *arguments: Any) -> Any:
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        pass


class _BlankMapping:
    """torch fills no subclass of dict but these, so a settings mapping arrives as an OrderedDict."""

    def __new__(cls, *arguments: Any) -> Any:
        return OrderedDict()


def weights_file(source: str | Path) -> Path:
    """The file itself, or the downloaded file of a published model."""
    source, _ = _file_and_part(source)
    if source.startswith(OFF_HUB):
        return _downloaded_by_timm(source.removeprefix(OFF_HUB))
    path = Path(source).expanduser()
    if path.is_dir():
        return next((path / name for name in FILE_NAMES if (path / name).exists()), path / FILE_NAMES[0])
    if path.exists() or not (name := HUB_NAME.fullmatch(source)):
        return path
    from huggingface_hub import errors, hf_hub_download

    try:
        try:
            return Path(hf_hub_download(name[1], FILE_NAMES[0]))
        except errors.EntryNotFoundError:
            return Path(hf_hub_download(name[1], FILE_NAMES[1]))
    except Exception as error:
        raise InputError(f"cannot download {name[1]} from the Hugging Face hub: {error}") from error


def _downloaded_by_timm(name: str) -> Path:
    from timm.models import get_pretrained_cfg_value
    from timm.models._hub import download_cached_file

    try:
        return Path(download_cached_file(str(get_pretrained_cfg_value(name, "url"))))
    except Exception as error:
        raise InputError(f"cannot download timm's weights for {name}: {error}") from error


def weights_digest(source: str | Path) -> str:
    """Of the file, and of the part that `source` chooses: two parts of one file are different weights."""
    with weights_file(source).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256")
    digest.update(_file_and_part(source)[1].encode())
    return digest.hexdigest()


def _file_and_part(source: str | Path) -> tuple[str, str]:
    """`last.pth#teacher` is that part of the file, unless a file has the whole name."""
    file, mark, part = str(source).rpartition("#")
    return (file, part) if mark and "/" not in part and not Path(source).expanduser().exists() else (str(source), "")


def read_weights(source: str | Path, *, ema: bool = True) -> StateDict:
    """A file's tensors under its own names; with `ema`, its averaged ones. Nothing in the file is run."""
    path = weights_file(source)
    if not path.is_file():
        raise InputError(f"there is no file of weights {path}")
    try:
        content = safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _unpickled(path)
    except Exception as error:
        raise InputError(f"{path} is not a file of plain tensors: {_why_unread(error)}") from error
    _, part = _file_and_part(source)
    try:
        return unwrapped(content, lambda text: console.notify(f"{path}: {text}"), ema=ema, part=part)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _why_unread(error: Exception) -> str:
    remedy = "If you trust it, load it yourself and save the state dict alone"
    if refused := re.search(r"[Uu]nsupported (?:global: )?GLOBAL (\S+)", str(error)):
        return f"it would run {refused[1]}. {remedy}"
    if cause := re.search(r"WeightsUnpickler error:\s*(.+)", str(error)):  # torch's own advice is to run the file
        return f"{cause[1][:200]}. {remedy}"
    return str(error).partition("\n")[0][:200] or "it is cut short"


def _unpickled(path: Path) -> Any:
    """By torch's restricted reader, which refuses any class or function that has no blank in its place."""
    blanks: list[Any] = []
    with suppress(Exception):  # `torch.load` says better what is wrong with the file
        for name in _globals_in(path):
            own_class = root_of(name) not in STANDARD_MODULES and name.rpartition(".")[2][:1].isupper()
            if own_class or HARMLESS_TYPES.fullmatch(name):
                blanks.append((_BlankMapping if MAPPINGS.search(name) else _Blank, name))
    with torch.serialization.safe_globals(blanks):
        return torch.load(path, map_location="cpu", weights_only=True)


def _globals_in(path: Path) -> Collection[str]:
    if zipfile.is_zipfile(path):
        return torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with path.open("rb") as file:  # the format before zip, which has three small pickles and then the content
        return [name for _ in range(4) for name in get_globals_in_pkl(file)]


def unwrapped(content: Any, notify: Notify = console.notify, *, ema: bool = True, part: str = "") -> StateDict:
    """The one network in what a file holds, from under whatever key it was saved."""
    if isinstance(content, list | tuple):  # as in (model.state_dict(), optimizer.state_dict(), epoch)
        content = {str(at): each for at, each in enumerate(content) if isinstance(each, Mapping)}
    states = dict(_states(content, ""))
    if part:
        return _named_part(states, part)
    networks = _networks(states)
    averaged = [key for key in networks if EMA.search(key)]
    others = [key for key in networks if key not in averaged]
    usual = [key for name in USUAL_KEYS for key in others if root_of(key) == name]
    others = [key for key in usual if root_of(key) == root_of(usual[0])] or others
    keys = averaged if averaged and (ema or not others) else others
    if len(keys) > 1:
        raise InputError(f"it holds several networks: {', '.join(keys)}. Choose one by ending its path with #{keys[0]}")
    if keys[0] not in averaged or not others:
        return networks[keys[0]]
    notify(f"using its EMA weights, {keys[0]}; for the others, end the path with #{others[0]}")
    # An average may leave out buffers and frozen parameters.
    base, state = networks[others[0]], networks[keys[0]]
    return base | state if state.keys() <= base.keys() else state


def _named_part(states: dict[str, StateDict], part: str) -> StateDict:
    """The tensors that `file#part` names: by a key, by a prefix of their names, or by both."""
    flat = {f"{key}.{name}".lstrip("."): tensor for key, state in states.items() for name, tensor in state.items()}
    for state in (flat, *states.values()):
        if chosen := _under(state, f"{part}."):
            return _without_wrappers(chosen)
    raise InputError(f"it has no part named {part!r}; its keys are: {', '.join(filter(None, states)) or 'none'}")


def _networks(states: dict[str, StateDict]) -> dict[str, StateDict]:
    """The states that may be the network. Beside one, a loss's or a probe's few tensors are left out."""
    found = {f"{key}.{name}".strip("."): half for key in states for name, half in _split_off_ema(states[key]).items()}
    if not found:
        raise InputError(
            "it is not a file of plain tensors: it has none under names. "
            "If it holds a whole pickled model, save model.state_dict() instead"
        )
    most = max(map(len, found.values()))
    return {key: _without_wrappers(state) for key, state in found.items() if 2 * len(state) > most or key in USUAL_KEYS}


def root_of(name: str) -> str:
    return name.partition(".")[0]


def _states(content: Any, key: str) -> Iterator[tuple[str, StateDict]]:
    """Each mapping of names to tensors, by its dotted key. A score or a count among them has no place in a module."""
    if not isinstance(content, Mapping) or key.count(".") > MAX_NESTING:
        return
    named = {name: value for name, value in content.items() if isinstance(name, str)}
    if state := {n: value for n, value in named.items() if isinstance(value, Tensor) and (value.ndim or "." in n)}:
        yield key, state
    for name, value in named.items():
        if not NOT_WEIGHTS.search(name):
            yield from _states(value, f"{key}.{name}".lstrip("."))


def _split_off_ema(state: StateDict) -> dict[str, StateDict]:
    """A training wrapper such as Lightning's keeps a network and its average in one mapping, under two prefixes."""
    sizes = Counter(map(root_of, state))
    large = [root for root, size in sizes.items() if 4 * size > len(state)]
    if len(large) > 1 and any(map(EMA.search, large)):
        return {root: _under(state, f"{root}.") for root in large}
    return {"": state}


def _under(state: StateDict, prefix: str) -> StateDict:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _without_wrappers(state: StateDict) -> StateDict:
    return {WRAPPERS.sub("", name): tensor for name, tensor in state.items() if not name.endswith("n_averaged")}


def without_prefix(net: nn.Module, state: StateDict) -> StateDict:
    """For any model: the tensors under the prefix, if there is one, behind which most of its own names are found."""
    wanted = net.state_dict().keys()
    starts = ((name, at + 1) for name in state for at, letter in enumerate(name) if letter == ".")
    votes = Counter({"": len(wanted & state.keys())})
    votes.update(name[:start] for name, start in starts if name[start:] in wanted)
    return _under(state, votes.most_common(1)[0][0])


def with_own_layers(net: nn.Module, state: StateDict, layers: Collection[str]) -> StateDict:
    """`state`, in which these layers or tensors are as `net` has them."""
    prefixes = tuple(f"{layer}." for layer in layers)
    own = {name: tensor for name, tensor in net.state_dict().items() if f"{name}.".startswith(prefixes)}
    return {name: tensor for name, tensor in state.items() if not f"{name}.".startswith(prefixes)} | own


def for_input_channels(net: nn.Module, state: StateDict, layers: Collection[str]) -> StateDict:
    """`state`, in which these convolutions give a grey image the response that it had, in one channel or in three."""
    wanted, adapted = net.state_dict(), {}
    for name in {f"{layer}.weight" for layer in layers} & wanted.keys() & state.keys():
        weight = state[name]
        if weight.ndim == wanted[name].ndim == 4 and {weight.shape[1], wanted[name].shape[1]} == {1, 3}:
            adapted[name] = weight.sum(1, keepdim=True) if weight.shape[1] == 3 else weight.repeat(1, 3, 1, 1) / 3
    return state | adapted


def require_match(net: nn.Module, state: StateDict) -> None:
    """Raises InputError, naming the tensors, unless `state` has exactly the names and shapes of `net`."""
    wanted = net.state_dict()
    # Old files, and those converted from other libraries, lack these. torch loads them all the same.
    norms = [name for name, layer in net.named_modules(remove_duplicate=False) if isinstance(layer, _NormBase)]
    counters = {f"{name}.num_batches_tracked".lstrip(".") for name in norms}
    faults = {
        "missing from the weights": [name for name in wanted if name not in state and name not in counters],
        "not in the model": [name for name in state if name not in wanted],
        "of another shape": [
            f"{name} ({list(state[name].shape)} in the weights, {list(tensor.shape)} in the model)"
            for name, tensor in wanted.items()
            if name in state and state[name].shape != tensor.shape
        ],
    }
    if lines := [f"{fault}: {listed(names, 8)}" for fault, names in faults.items() if names]:
        raise InputError("the weights do not fit the model. Tensors " + "; ".join(lines))
