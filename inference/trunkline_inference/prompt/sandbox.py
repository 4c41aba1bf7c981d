"""Jinja's sandbox, made quick. It gives and refuses what the stock one does.

The stock checks take most of a render. Here they are skipped for the few exact types of which their answer is
known, and everything else still goes through them.
"""

from collections.abc import Mapping
from types import BuiltinMethodType
from typing import Any

from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame, optimizeconst
from jinja2.exceptions import SecurityError
from jinja2.filters import do_trim
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace, missing

_DICT_ATTRIBUTES = frozenset(dir(dict))
_DICT_READERS = frozenset({"get", "items", "keys", "values"})
_LOOP_FACTS = frozenset({"index", "index0", "first", "last", "length", "previtem", "nextitem"})
_TEXT_METHODS = frozenset({"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"})
_TESTS = {
    "string": "isinstance({}, str)",
    "defined": "(not isinstance({}, Undefined))",
    "undefined": "isinstance({}, Undefined)",
}


class Lasting(dict[str, Any]):
    """A mapping that is rendered turn after turn and never changes, so that its JSON is written once."""

    # With an underscore, so that templates cannot read it.
    _json: str | None = None


class _Namespace(Namespace):
    """Holds its values as plain attributes, which take no Python call to read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **values: Any) -> None:
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):  # transformers refuses these too
            raise SecurityError(f"A namespace cannot hold {name!r}.")
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class _Generator(CodeGenerator):
    """Writes the most common reads and tests in line."""

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:
        self._namespaces = {reference.name for reference in node.find_all(nodes.NSRef)}
        super().visit_Template(node, frame)

    @optimizeconst
    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        key = repr(node.attr)
        if node.attr in _DICT_ATTRIBUTES:
            super().visit_Getattr(node, frame)
        elif isinstance(node.node, nodes.Name) and node.node.name in self._namespaces:
            holds = f"environment.namespace_class and {key} in held.__dict__"
            self._read(node.node, frame, f"held.__dict__[{key}]", holds, f"getattr(held, {key})")
        elif node.attr in _LOOP_FACTS:
            self._read(node.node, frame, f"held.{node.attr}", "LoopContext", f"getattr(held, {key})")
        else:
            self._read(node.node, frame, f"held[{key}]", f"dict and {key} in held", f"getattr(held, {key})")

    @optimizeconst
    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        if isinstance(node.arg, nodes.Const) and type(node.arg.value) is str:
            key = repr(node.arg.value)
            self._read(node.node, frame, f"held[{key}]", f"dict and {key} in held", f"getitem(held, {key})")
        else:
            super().visit_Getitem(node, frame)

    @optimizeconst
    def visit_Test(self, node: nodes.Test, frame: Frame) -> None:
        if node.name not in _TESTS or node.args or node.kwargs or node.dyn_args or node.dyn_kwargs:
            super().visit_Test(node, frame)
            return
        before, after = _TESTS[node.name].split("{}")
        self.write(before)
        self.visit(node.node, frame)
        self.write(after)

    def _read(self, owner: nodes.Expr, frame: Frame, quick: str, condition: str, checked: str) -> None:
        # One name serves nested reads too, since the inner one is over before the outer one sets it.
        self.write(f"({quick} if type(held := (")
        self.visit(owner, frame)
        self.write(f")) is {condition} else environment.{checked})")


def _takes_only(macro: Macro, args: tuple[Any, ...]) -> bool:
    return len(args) <= len(macro.arguments) and not (
        macro.caller or macro.catch_kwargs or macro.catch_varargs
    )


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict) or (type(value) not in (str, list) and isinstance(value, Mapping))


def _trim(value: Any, chars: str | None = None) -> str:
    return value.strip(chars) if type(value) is str else do_trim(value, chars)


class Sandbox(ImmutableSandboxedEnvironment):
    code_generator_class = _Generator
    namespace_class = _Namespace

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.globals["namespace"] = _Namespace
        self.filters["trim"] = _trim
        self.tests["mapping"] = _is_mapping

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is _Namespace:
            if attribute in obj.__dict__:
                return obj.__dict__[attribute]
        elif kind is dict or (kind is Lasting and not attribute.startswith("_")):
            if attribute in _DICT_READERS:
                return getattr(obj, attribute)
            if attribute not in _DICT_ATTRIBUTES:
                return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        elif kind is str and attribute in _TEXT_METHODS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Jinja adds the loop's variables, for callables that ask for the context. These do not.
        if not kwargs or (len(kwargs) == 1 and "_loop_vars" in kwargs):
            if type(obj) is Macro and _takes_only(obj, args) and not context.eval_ctx.autoescape:
                return obj._func(*args, *[missing] * (len(obj.arguments) - len(args)))
            if type(obj) is BuiltinMethodType and type(obj.__self__) in (str, dict, Lasting):
                return obj(*args)
        return super().call(context, obj, *args, **kwargs)
