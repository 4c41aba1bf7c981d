"""Lets a chat template's loop over the messages go on from where the conversation's last render left it.

A loop's passes depend on its items and on the variables that its body names. Their only effects are their
text and what they set in namespaces. So where a loop starts with the same variables, and its first passes
looked only at items that are still the same, their text and namespaces are taken from the last render.
"""

import collections
import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.runtime import Context, LoopContext

from trunkline_inference.prompt.loop_inputs import resumable_loops
from trunkline_inference.prompt.sandbox import TemplateNamespace, members_of

# No template can spell these names.
RENDER_STATE = "render state"
_FILTER = "loop resuming"
# A checkpoint is taken before each of a loop's last passes, since the next request may differ in those.
_LAST_PASSES = 8
_MAX_CHECKPOINTS = 16
_SCALARS = (str, int, float, type(None))

_Members = Mapping[str, Mapping[str, Any]]  # by the variable that holds the namespace


@dataclass(frozen=True)
class _Checkpoint:
    """What a loop's first passes did."""

    num_passes: int
    # The last position in the loop's list that they may have looked at.
    reach: float
    texts: tuple[str, ...]
    members: _Members


@dataclass(frozen=True)
class LoopRecord:
    """One run of a loop."""

    # Its plain variables, and its namespaces' members, before the first pass.
    inputs: tuple[Mapping[str, Any], _Members]
    items: list[Any]
    checkpoints: Sequence[_Checkpoint]


# By a loop's number, a conversation's latest record, and the last one with other inputs. Idle prefill also
# renders the conversation as a user's message would change it, which must not displace the run's own record.
LoopRecords = dict[int, tuple[LoopRecord, ...]]


class RenderState:
    """One render's output so far, and the loop that is running. The rewritten template calls its methods."""

    def __init__(self, records: LoopRecords | None) -> None:
        self.outputs: list[str] = []
        self._records = records
        self._variables: Mapping[str, Any] = {}
        self._run: _LoopRun | None = None

    def close(self) -> None:
        """A record may hold a macro or a generator, and so this state, which must not hold older records."""
        self._records = None

    def declare(self, variables: Mapping[str, Any]) -> None:
        self._variables = variables

    def start(self, items: Any, number: int) -> Any:
        namespaces = [each for each in self._variables.values() if type(each) is TemplateNamespace]
        has_aliases = len(set(map(id, namespaces))) < len(namespaces)
        self._run = None
        if self._records is not None and type(items) is list and not has_aliases:
            self._run = _LoopRun(self._records, number, self._variables, items, self.outputs)
        return items

    def skips(self, loop: LoopContext) -> bool:
        return self._run is not None and self._run.before_pass(loop)

    def reads(self, position: Any) -> Any:
        if self._run:
            # A negative position counts from the end, which moves.
            is_fixed = type(position) is int and position >= 0
            self._run.reach = max(self._run.reach, position if is_fixed else math.inf)
        return position

    def scans(self, positions: Any) -> Iterator[Any]:
        """A scan that ends early has not seen how long the list is."""
        if type(positions) is not range:
            self.reads(math.inf)
        yield from map(self.reads, positions)
        self.reads(math.inf)


class _LoopRun:
    def __init__(
        self,
        records: LoopRecords,
        number: int,
        variables: Mapping[str, Any],
        items: list[Any],
        outputs: list[str],
    ) -> None:
        self.reach: float = 0
        self._outputs = outputs
        self._namespaces = {name: each for name, each in variables.items() if type(each) is TemplateNamespace}
        plain = {name: each for name, each in variables.items() if name not in self._namespaces}
        inputs, valid, others = (plain, self._members()), [], []
        for earlier in records.get(number, ()):
            if _is_same(earlier.inputs, inputs):
                num_same = _num_same(earlier.items, items)
                valid = [checkpoint for checkpoint in earlier.checkpoints if checkpoint.reach < num_same]
            else:
                others.append(earlier)
        # The records get this list, to which the run adds.
        self._checkpoints: list[_Checkpoint] = valid
        records[number] = (LoopRecord(inputs, items, self._checkpoints), *others[:1])
        self._num_items = len(items)
        # The outputs from here on are in no checkpoint yet.
        self._unsaved = len(outputs)

    def before_pass(self, loop: LoopContext) -> bool:
        """Returns whether this pass, and perhaps some after it, have been taken from the record."""
        if loop.index0 == 0 and self._checkpoints:
            self._restore(self._checkpoints[-1], loop)
            return True
        if loop.index0 and self._num_items - loop.index0 <= _LAST_PASSES:
            self._save(loop.index0)
        return False

    def _members(self) -> _Members:
        return {name: dict(members_of(namespace)) for name, namespace in self._namespaces.items()}

    def _restore(self, checkpoint: _Checkpoint, loop: LoopContext) -> None:
        collections.deque(itertools.islice(loop, checkpoint.num_passes - 1), maxlen=0)
        for name, members in checkpoint.members.items():
            for key, value in members.items():
                self._namespaces[name][key] = value
        self._outputs += checkpoint.texts
        self.reach, self._unsaved = checkpoint.reach, len(self._outputs)

    def _save(self, num_passes: int) -> None:
        members = self._members()
        last = self._checkpoints[-1] if self._checkpoints else _Checkpoint(0, 0, (), {})
        if last.num_passes < num_passes and _is_data(members):
            texts = (*last.texts, "".join(self._outputs[self._unsaved :]))
            # A pass can see the next item, in `loop.nextitem` and `loop.last`.
            self._checkpoints.append(_Checkpoint(num_passes, max(self.reach, num_passes), texts, members))
            del self._checkpoints[:-_MAX_CHECKPOINTS]
            self._unsaved = len(self._outputs)


def _num_same(earlier: Sequence[Any], later: Sequence[Any]) -> int:
    other_objects = itertools.compress(itertools.count(), map(operator.is_not, earlier, later))
    changed = (index for index in other_objects if not _is_same(earlier[index], later[index]))
    return next(changed, min(len(earlier), len(later)))


def _is_same(earlier: Any, later: Any) -> bool:
    """Whether a template cannot tell values of two renders apart. `==` ignores key order and types.

    An object that two renders share was given to both, and the sandbox lets neither change it.
    """
    if earlier is later:
        return True
    if type(earlier) is not type(later):
        return False
    if isinstance(earlier, dict):
        return _is_same([*earlier, *earlier.values()], [*later, *later.values()])
    if isinstance(earlier, list | tuple):
        return len(earlier) == len(later) and all(map(_is_same, earlier, later))
    if isinstance(earlier, float):
        return repr(earlier) == repr(later)
    return isinstance(earlier, str | int | jinja2.Undefined) and bool(earlier == later)


def _is_data(value: Any) -> bool:
    """Whether the value has no state that a later pass could change, as a cycler or a generator has."""
    if isinstance(value, dict):
        return _is_data([*value, *value.values()])
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    return isinstance(value, (*_SCALARS, jinja2.Undefined))


@jinja2.pass_context
def _call_state(context: Context, value: Any, method: str, *arguments: Any) -> Any:
    return getattr(context.parent[RENDER_STATE], method)(value, *arguments)


def _through(value: nodes.Node, method: str, *arguments: Any) -> nodes.Filter:
    constants = [nodes.Const(argument) for argument in (method, *arguments)]
    return nodes.Filter(value, _FILTER, constants, [], None, None)


def add_resuming(tree: nodes.Template, environment: jinja2.Environment) -> None:
    """Rewrites each loop that can be resumed to report to the render's `RenderState`."""
    environment.filters[_FILTER] = _call_state
    for number, (siblings, loop, inputs) in enumerate(list(resumable_loops(tree))):
        for subscript in inputs.subscripts:
            subscript.arg = _through(subscript.arg, "reads")
        for scan in inputs.scans:
            scan.iter = _through(scan.iter, "scans")
        pairs = [nodes.Pair(nodes.Const(name), nodes.Name(name, "load")) for name in sorted(inputs.names)]
        # In a scope of their own, these reads do not change which variable a name stands for elsewhere.
        declaration = nodes.Scope([nodes.ExprStmt(_through(nodes.Dict(pairs), "declare"))])
        siblings.insert(next(place for place, each in enumerate(siblings) if each is loop), declaration)
        loop.iter = _through(loop.iter, "start", number)
        loop.body.insert(
            0, nodes.If(_through(nodes.Name("loop", "load"), "skips"), [nodes.Continue()], [], [])
        )
    tree.set_lineno(1).set_environment(environment)
