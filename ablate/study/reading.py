"""A study file's text as plain values, with the line of every key."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError, events, nodes

from ablate.errors import InputError
from ablate.study.problems import Problems
from ablate.usercode.references import reference_to

StudyInput = str | Path | Mapping[str, Any]
Overrides = Sequence[str] | Mapping[str, Any]
MAX_BYTES = 100_000
MAX_NESTING = 12
MAX_VALUES = 20_000  # with aliases expanded
MAX_ALIASES = 200
SECTIONS = ("data", "model", "train", "search", "ablation", "resources")
# Setting one of these replaces the other.
ALTERNATIVES = {
    **{"model.heads": "model.head_dim", "model.head_dim": "model.heads", "train.warmup": "train.warmup_epochs"},
    **{"model.embed_dim": "model.widths", "model.widths": "model.embed_dim"},
}
OPEN_SECTIONS = ("model.options", "model.args", "train.optimizer_args")  # other code says which keys they have


@dataclass
class Document:
    name: str  # as messages show it
    content: dict[str, Any]
    lines: dict[str, int] = field(default_factory=dict)  # by dotted key
    overridden: set[str] = field(default_factory=set)
    problems: Problems = field(default_factory=list)
    path: Path | None = None  # absolute; None for a mapping

    def error(self, problems: Problems) -> InputError:
        """One error for all the problems, in the order of the file."""
        lines = []
        for key, text in sorted(dict.fromkeys(problems), key=lambda problem: self._place(problem[0])[0]):
            where = self._place(key)[1]
            lines.append(f"{where}: {key}: {text}" if key else f"{where}: {text}")
        return InputError("\n".join(lines))

    def _place(self, key: str) -> tuple[int, str]:
        """The key's line, and how a message names it."""
        while key:
            if key in self.overridden:
                return 0, "--set"
            if key in self.lines:
                return self.lines[key], f"{self.name}:{self.lines[key]}"
            key = key.rpartition(".")[0]
        return 0, self.name

    def apply(self, assignments: Sequence[str]) -> None:
        """Apply `--set KEY=VALUE` arguments."""
        for assignment in assignments:
            key, equals, text = (part.strip() for part in assignment.partition("="))
            if not (key and equals):
                raise InputError(f"--set {assignment}: expected KEY=VALUE, such as train.epochs=8")
            value = _parse(text, f"--set {key}")[0]
            section, _, factor = key.partition(".")
            space = self.content.get("space")
            factors = dict(flatten(space)) if isinstance(space, dict) else {}
            if section == "space" and factor:  # its keys hold dots themselves
                factors[factor] = value
                self.content["space"] = {name: entry for name, entry in factors.items() if entry is not None}
            else:
                # A value given by hand holds, also where the file lets that key vary.
                pinned = factors.keys() & {key, ALTERNATIVES.get(key)}
                sets_baseline = self.content.get("ablation") is not None and not value_at(self.content, "ablation.arms")
                if pinned and not sets_baseline:
                    self.content["space"] = {name: entry for name, entry in factors.items() if name not in pinned}
                self.content = with_value(self.content, key, value)
            self.overridden.add(key)


def as_assignments(overrides: Overrides) -> list[str]:
    """As `--set` takes them. In a mapping, `{"train": {"epochs": 8}}` means the same as `{"train.epochs": 8}`."""
    if not isinstance(overrides, Mapping):
        return [overrides] if isinstance(overrides, str) else list(overrides)
    values: dict[str, Any] = {}
    for key, value in _plain(overrides, [MAX_VALUES]).items():
        if key in (*SECTIONS, "space") and isinstance(value, dict) and value:
            values |= dict(flatten(value, f"{key}."))
        else:
            values[key] = value
    return [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in values.items()]


def flatten(entries: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """`model: {heads: ...}` means the same as `model.heads: ...`."""
    for key, value in entries.items():
        if f"{prefix}{key}" in ("data", "model", "train", *OPEN_SECTIONS) and isinstance(value, dict):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def value_at(sections: Mapping[str, Any], key: str) -> Any:
    value: Any = sections
    for part in key.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def with_value(content: Any, key: str, value: Any, prefix: str = "") -> dict[str, Any]:
    """A copy of nested mappings with the dotted `key` set."""
    first, _, rest = key.partition(".")
    copy = dict(content) if isinstance(content, dict) else {}
    copy[first] = with_value(copy.get(first), rest, value, f"{prefix}{first}.") if rest else value
    if other := ALTERNATIVES.get(prefix + first):
        copy.pop(other.removeprefix(prefix), None)
    return copy


def read_document(source: StudyInput) -> Document:
    if isinstance(source, Mapping):
        return Document("study", _tidy(_plain(source, [MAX_VALUES])))
    try:
        with Path(source).open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {source}: {error.strerror}") from None
    if len(text) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES:,} bytes")
    content, document = _parse(text, str(source))
    if not isinstance(content, dict):
        raise InputError(
            f"{source}:1: expected sections such as `model:` and `train:`; `ablate init` writes an example"
        )
    document.content, document.path = _tidy(content), Path(source).absolute()
    return document


def to_yaml(content: Mapping[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.default_flow_style, yaml.width = None, 120
    yaml.dump(content, text)
    return text.getvalue()


def _tidy(content: dict[str, Any]) -> dict[str, Any]:
    """A heading with nothing under it is an empty section."""
    return {key: {} if value is None and key in (*SECTIONS, "space") else value for key, value in content.items()}


def _plain(value: Any, allowance: list[int], depth: int = 0) -> Any:
    allowance[0] -= 1
    if depth > MAX_NESTING or allowance[0] < 0:
        raise InputError(f"the study is past the limit of {MAX_NESTING} levels or {MAX_VALUES:,} values")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, allowance, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, allowance, depth + 1) for item in value]
    if callable(value):
        return reference_to(value)
    if hasattr(value, "tolist"):  # NumPy
        return _plain(value.tolist(), allowance, depth + 1)
    return value if value is None or isinstance(value, bool | int | float | str) else str(value)  # paths, dates


def _parse(text: str | bytes, name: str) -> tuple[Any, Document]:
    yaml, document = YAML(typ="safe", pure=True), Document(name, {})
    yaml.allow_duplicate_keys = True  # `_index` reports them, with the other problems of the file
    try:
        _check_limits(text, name)
        root = yaml.compose(text)
        if root is None:
            return None, document
        _index(root, "", document)
        return _plain(yaml.constructor.construct_document(root), [MAX_VALUES]), document
    except InputError:
        raise
    except (YAMLError, ValueError, TypeError) as error:
        raise InputError(_syntax_message(error, name) + _pasting_hint(text)) from None


def _syntax_message(error: Exception, name: str) -> str:
    if not (mark := getattr(error, "problem_mark", None)):
        cause = str(error).partition("\n")[0]
        return f"{name}: {cause}" + ("; save the file as UTF-8 text" if hasattr(error, "encoding") else "")
    problem, context, start = (getattr(error, part, None) for part in ("problem", "context", "context_mark"))
    hint = "; indent with spaces, not tabs" if "\\t" in str(problem) else ""
    where = f" ({context}, from line {start.line + 1})" if context and start else ""
    return f"{name}:{mark.line + 1}: not valid YAML: {problem}{where}{hint}"


def _pasting_hint(text: str | bytes) -> str:
    """What comes along when a file is copied from a web page or a chat."""
    content = text.encode(errors="replace") if isinstance(text, str) else text
    if (at := content.find("\N{NO-BREAK SPACE}".encode())) >= 0:
        return f"; line {len(content[: at + 1].splitlines())} has a no-break space, so retype its spaces"
    return "; remove the ``` lines" if b"```" in content else ""


def _check_limits(text: str | bytes, name: str) -> None:
    """Count from the event stream, before anything recursive or expanding sees the file."""
    opened: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    values = aliases = 0
    for event in YAML(typ="safe", pure=True).parse(text):
        if isinstance(event, events.AliasEvent):
            aliases += 1
            inside_itself = any(anchor == event.anchor for anchor, _ in opened)
            values += MAX_VALUES if inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, values))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, events.ScalarEvent):
            values += 1
        for count, limit, what in (
            (len(opened), MAX_NESTING, "levels of nesting"),
            (aliases, MAX_ALIASES, "aliases"),
            (values, MAX_VALUES, "values, with aliases expanded"),
        ):
            if count > limit:
                raise InputError(f"{name}:{event.start_mark.line + 1}: past the limit of {limit:,} {what}")


def _index(node: nodes.Node, path: str, document: Document) -> None:
    """Note each key's line, and what YAML would misread without a word."""
    if isinstance(node, nodes.SequenceNode):
        for item in node.value:
            _index(item, path, document)
        for before, item in pairwise(node.value):
            touching = item.start_mark.index - before.end_mark.index == 1
            if touching and re.fullmatch(r"\d+,0\d+", f"{before.value},{item.value}"):
                hint = f"{before.value},{item.value} reads as two numbers; write decimals with a point"
                document.problems.append((path, hint))
    elif isinstance(node, nodes.MappingNode):
        seen: dict[str, int] = {}
        for key_node, value_node in node.value:
            key, line = str(key_node.value), key_node.start_mark.line + 1
            dotted = f"{path}.{key}" if path else key
            document.lines[dotted] = line
            if key in seen:
                document.problems.append((dotted, f"duplicate key; it is also on line {seen[key]}"))
            seen[key] = line
            _index(value_node, dotted, document)
