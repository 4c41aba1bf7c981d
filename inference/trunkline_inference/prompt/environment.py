"""Compiles a chat template in the environment that transformers gives it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser

from trunkline_inference.core.interruption import interruption_point
from trunkline_inference.prompt.loop_exits import add_loop_exits
from trunkline_inference.prompt.loop_resuming import RENDER_STATE, LoopRecords, RenderState, add_resuming
from trunkline_inference.prompt.sandbox import Sandbox, TemplateNamespace
from trunkline_inference.prompt.searches import SEARCH_STATE, Searches, SearchState
from trunkline_runtime.errors import InvalidRequest, StartupError

ChatMessage = dict[str, Any]
ChatTool = Mapping[str, Any]

_OUTPUTS_BETWEEN_INTERRUPTIONS = 256
_PLAIN_JSON = json.JSONEncoder(ensure_ascii=False, check_circular=False)


class CachedJsonDict(dict[str, Any]):
    """A dict that never changes, so that `tojson` serializes it once and not on every turn."""

    # The underscore keeps templates from reading it.
    _json: str | None = None


class _DictFactory:
    """Stands in for `dict`, whose unbound methods would let a template change the cached messages."""

    __call__ = staticmethod(dict[Any, Any])
    fromkeys = staticmethod(dict.fromkeys)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it only opens a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    if indent is None and not (ensure_ascii or separators or sort_keys):
        if type(value) is CachedJsonDict:
            value._json = value._json or _PLAIN_JSON.encode(value)
            return value._json
        return str(value) if type(value) is int else _PLAIN_JSON.encode(value)
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@dataclass(frozen=True)
class CompiledTemplate:
    """A compiled chat template."""

    template: jinja2.Template
    # The template's variable names and string constants, which suggest what to probe.
    names: Sequence[str]
    constants: frozenset[str]
    # The variable in which the template takes tools.
    tools_name: str = "tools"

    def run(
        self,
        messages: Sequence[ChatMessage],
        tools: Sequence[ChatTool],
        variables: Mapping[str, Any],
        add_header: bool = True,
        records: LoopRecords | None = None,
    ) -> str:
        """With `records`, loops go on from those of the conversation's last render, and update them."""
        state = RenderState(records)
        given = {
            "messages": messages,
            "add_generation_prompt": add_header,
            SEARCH_STATE: SearchState(messages),
            RENDER_STATE: state,
        }
        values = {**variables, **given, **({self.tools_name: tools} if tools else {})}
        try:
            for count, output in enumerate(self.template.generate(values)):
                state.outputs.append(output)
                if not count % _OUTPUTS_BETWEEN_INTERRUPTIONS:
                    interruption_point()
            return "".join(state.outputs)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidRequest(f"The model's chat template refuses the conversation: {error!r}") from error
        finally:
            state.close()


def compile_template(source: str) -> CompiledTemplate:
    """Compiles a chat template in Jinja's sandbox, since templates are downloaded code."""
    environment = Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"]
    )
    environment.filters |= {"tojson": _to_json, "from_json": json.loads}
    environment.globals |= {
        "raise_exception": _refuse,
        "namespace": TemplateNamespace,
        "dict": _DictFactory(),
    }
    try:
        tree = environment.parse(source)
        names = sorted({node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"})
        constants = frozenset(node.value for node in tree.find_all(nodes.Const) if type(node.value) is str)
        Searches(environment).rewrite(tree)
        add_loop_exits(tree)
        add_resuming(tree, environment)
        return CompiledTemplate(environment.from_string(tree), names, constants)
    except (jinja2.TemplateSyntaxError, SyntaxError) as error:
        raise StartupError(f"The chat template is not valid Jinja, line {error.lineno}: {error}") from error
