"""What one function says and which names it uses, apart from comments, layout and the version of Python."""

import ast
import dis
import linecache
import warnings
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.util import decode_source
from types import CodeType
from typing import Any

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
WITHOUT_EFFECT = ("annotation", "returns", "type_comment", "type_params", "kind", "ctx", "simple")
MUTATORS = {"append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear", "remove"}


@dataclass
class Usage:
    """Names of variables and attributes, by what code does with them."""

    mentioned: set[str] = field(default_factory=set)
    rebound: set[str] = field(default_factory=set)  # globals, or attributes of one or of a class
    mutated: set[str] = field(default_factory=set)
    whole: set[str] = field(default_factory=set)  # used other than as `name[key]`
    inherited: set[str] = field(default_factory=set)  # from a library's class, which may call it

    def add(self, other: "Usage") -> None:
        for kind, names in vars(self).items():
            names |= vars(other)[kind]

    def __len__(self) -> int:
        return sum(map(len, vars(self).values()))


@dataclass
class FunctionFacts:
    """What a function says, and which names it uses."""

    text: str
    defaults: list[ast.expr]
    usage: Usage
    globals: set[str]
    locals: set[str]
    imports: list[tuple[str, int, tuple[str, ...]]]  # the module, its leading dots, and the names taken from it
    searched: list[str]  # what it calls `getattr` on, with a name that is only known as it runs


def canonical(node: Any) -> str:
    """Empty fields are left out, as each Python adds some."""
    if isinstance(node, list):
        return f"[{', '.join(canonical(part) for part in node if not _is_idle(part))}]"
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AnnAssign) and node.value:
        node = ast.Assign([node.target], node.value)
    if isinstance(node, ast.JoinedStr):
        node = ast.JoinedStr([part for part in node.values if getattr(part, "value", None) != ""])
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = sorted((name, part) for name, part in ast.iter_fields(node) if name not in WITHOUT_EFFECT)
    texts = (f"{name}={canonical(part)}" for name, part in fields if part not in (None, []))
    return f"{type(node).__name__}({', '.join(texts)})"


def _is_idle(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def source_of(file: str, sources: Mapping[str, bytes]) -> str:
    """A notebook keeps its cells in `linecache`."""
    if file in sources:
        return decode_source(sources[file])
    linecache.checkcache(file)
    return "".join(linecache.getlines(file))


@lru_cache(maxsize=256)
def parsed(source: str) -> tuple[ast.Module, list[CodeType]]:
    try:
        with warnings.catch_warnings(action="ignore"):
            code = compile(source, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
            return ast.parse(source), list(_nested(code))
    except (SyntaxError, ValueError):  # in the middle of an edit
        return ast.Module([], []), []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> list[Any]:
    """The same whether a function was compiled with its file, or alone as in a notebook."""
    kept = [each for each in dis.get_instructions(code) if each.opname not in ("NOP", "PUSH_NULL", "EXTENDED_ARG")]
    offsets = [each.offset for each in kept]

    def argument(instruction: dis.Instruction) -> Any:
        value = instruction.argval
        if instruction.opcode in dis.hasjrel:
            return bisect_left(offsets, value)
        if isinstance(value, CodeType):
            return _instructions(value)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [(each.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(each)) for each in kept]


def _definitions(code: CodeType, source: str) -> list[Definition]:
    """Found by what they compile to, since the file may have been edited after it was imported."""
    tree, compiled = parsed(source)
    instructions = _instructions(code)
    twins = [each for each in compiled if each.co_name == code.co_name and _instructions(each) == instructions]
    if not (twin := min(twins, key=lambda each: abs(each.co_firstlineno - code.co_firstlineno), default=None)):
        return []
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, Definition) and getattr(node, "name", "<lambda>") == code.co_name
        if [*getattr(node, "decorator_list", ()), node][0].lineno == twin.co_firstlineno
    ]
    columns = {(start, end) for _, _, start, end in twin.co_positions()}  # one line may hold several lambdas
    return [
        n for n in found if isinstance(n.body, ast.expr) and (n.body.col_offset, n.body.end_col_offset) in columns
    ] or found


def _body(node: Definition) -> str:
    """Its parameters are told from the function itself, and registering it changes nothing in it."""
    decorators = [each for each in getattr(node, "decorator_list", ()) if "register" not in ast.unparse(each)]
    return canonical(decorators) + canonical(node.body)


def _name(node: ast.AST) -> str:
    """Of the variable or attribute that holds `a.b[0][1]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "attr", None) or getattr(node, "id", "")


@lru_cache(maxsize=4096)
def read(code: CodeType, source: str) -> FunctionFacts:
    """Without its source, as after `exec`, the text is the bytecode."""
    definitions = _definitions(code, source)
    text = " ".join(map(_body, definitions)) or repr(_instructions(code))
    defaults = [each for node in definitions for each in (*node.args.defaults, *node.args.kw_defaults) if each]
    reading = FunctionFacts(text, defaults, usage := Usage(), set(), set(), [], [])
    for part in _nested(code):
        steps = [step for step in dis.get_instructions(part) if step.opname != "EXTENDED_ARG"]
        for at, step in enumerate(steps):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                reading.globals.add(step.argval)
            elif step.opname == "STORE_GLOBAL" or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
                usage.rebound.add(step.argval)
            elif step.opname == "IMPORT_NAME":
                reading.imports.append((step.argval, steps[at - 2].argval, steps[at - 1].argval or ()))
            if "FAST" in step.opname or step.opname == "MAKE_CELL":
                reading.locals.update(step.argval if isinstance(step.argval, tuple) else [step.argval])
            elif isinstance(step.argval, str):
                usage.mentioned.add(step.argval)
    if "locals" in reading.globals:
        reading.locals.update(code.co_varnames)
    if not definitions:
        usage.whole |= usage.mentioned
    nodes = [node for definition in definitions for node in ast.walk(definition)]
    indexed = [node.value for node in nodes if isinstance(node, ast.Subscript)]
    usage.whole |= {_name(node) for node in set(nodes) - set(indexed) if isinstance(node, ast.Name | ast.Attribute)}
    for node in nodes:
        _note(node, reading)
    return reading


def _note(node: ast.AST, reading: FunctionFacts) -> None:
    match node:
        case ast.Subscript(ctx=ast.Store() | ast.Del()):
            reading.usage.mutated.add(_name(node))
        case ast.Attribute(value=holder, attr=name, ctx=ast.Store()):
            if ast.unparse(holder) in (*reading.globals, "cls", "type(self)", "self.__class__"):
                reading.usage.rebound.add(name)
        case ast.Call(func=ast.Attribute(value=holder, attr=name)) if name in MUTATORS or name.endswith("_"):
            reading.usage.mutated.add(_name(holder))
        case ast.Call(func=function, args=[ast.Constant(value=str(name))]) if _name(function) == "import_module":
            reading.imports.append((name, 0, ()))
        case ast.Call(func=ast.Name(id="getattr"), args=[holder, key, *_]) if not isinstance(key, ast.Constant):
            reading.searched.append(ast.unparse(holder).partition(".")[0])


def statements_on(name: str, source: str, within: str | None = None) -> list[ast.stmt]:
    """Those of a file, or of its class `within`, that define `name`, assign to a part of it or call a part."""
    tree = parsed(source)[0]
    classes = (node for node in (ast.walk(tree) if within else ()) if isinstance(node, ast.ClassDef))
    body = [each for node in classes if node.name == within for each in node.body] if within else tree.body
    return [statement for statement in body if name in _subjects(statement)]


def _subjects(node: ast.AST) -> list[str]:
    parts: list[Any] = []
    match node:
        case ast.Name(id=name) | ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.If() if "__main__" not in ast.unparse(node.test):
            parts = [*node.body, *node.orelse]
        case ast.Try() | ast.With() | ast.For():
            parts = list(node.body)
        case ast.Assign():
            parts = list(node.targets)
        case ast.Tuple():
            parts = list(node.elts)
        case ast.AnnAssign(target=part) | ast.AugAssign(target=part) | ast.Call(func=part):
            parts = [part]
        case ast.Attribute(value=part) | ast.Subscript(value=part) | ast.Expr(value=part):
            parts = [part]
    return [name for part in parts for name in _subjects(part)]
