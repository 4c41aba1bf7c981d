"""Finds a chat template's loops that can be resumed, and everything that their passes can read."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from jinja2 import nodes

# These depend on a pass's position and its two neighbours, and not on the number of passes.
_LOCAL_FACTS = frozenset({"index", "index0", "first", "last", "previtem", "nextitem", "cycle"})


@dataclass(frozen=True)
class LoopInputs:
    """What a loop's body reads besides its own item."""

    # The variables of the body and of the macros that it may call. Some are only local.
    names: set[str]
    # Where it reads the loop's list: `items[position]`, and `for n in range(start, items | length)`.
    subscripts: list[nodes.Getitem]
    scans: list[nodes.For]


def resumable_loops(tree: nodes.Template) -> Iterator[tuple[list[nodes.Node], nodes.For, LoopInputs]]:
    """Yields each with the statements that it stands among."""
    # A block reads variables in another way, and `sameas` could tell a value from its remembered equal.
    identity_tests = (test for test in tree.find_all(nodes.Test) if test.name == "sameas")
    if tree.find(nodes.Block) or not all(map(_compares_with_keyword, identity_tests)):
        return
    bindings = Counter(name.name for name in tree.find_all(nodes.Name) if name.ctx != "load")
    bindings.update(macro.name for macro in tree.find_all(nodes.Macro))
    macros: dict[str, nodes.Macro] = {}
    for statement in tree.body[:]:
        if isinstance(statement, nodes.Macro) and bindings[statement.name] == 1:
            macros[statement.name] = statement
        for siblings, loop in _outermost_loops(tree.body, statement):
            if inputs := _inputs(loop, macros):
                yield siblings, loop, inputs


def _compares_with_keyword(test: nodes.Test) -> bool:
    values = [getattr(argument, "value", argument) for argument in test.args]
    return len(values) == 1 and isinstance(values[0], bool | None)


def _outermost_loops(
    siblings: list[nodes.Node], statement: nodes.Node
) -> Iterator[tuple[list[nodes.Node], nodes.For]]:
    """These run at most once, and write straight to the prompt."""
    if isinstance(statement, nodes.For):
        yield siblings, statement
    elif isinstance(statement, nodes.If):
        for branch in (statement.body, *(other.body for other in statement.elif_), statement.else_):
            for inner in branch[:]:
                yield from _outermost_loops(branch, inner)


def _inputs(loop: nodes.For, macros: Mapping[str, nodes.Macro]) -> LoopInputs | None:
    body = list(_walk(loop.body))
    facts = [node.attr for node in body if isinstance(node, nodes.Getattr) and _is_named(node.node, "loop")]
    if loop.recursive or loop.test or loop.else_ or not _LOCAL_FACTS.issuperset(facts):
        return None
    items = loop.iter.name if isinstance(loop.iter, nodes.Name) else ""
    subscripts = [
        node
        for node in body
        if isinstance(node, nodes.Getitem) and _is_named(node.node, items)
        if not isinstance(node.arg, nodes.Slice)
    ]
    scans = [node for node in body if isinstance(node, nodes.For) and _counts_to_end(node.iter, items)]
    uses = Counter(_names(body)) - Counter({"loop": len(facts), items: len(subscripts) + len(scans)})
    names = _with_macros(set(uses), macros)
    # Any other use of the list may depend on all of it, and so on each turn's new messages.
    if "loop" in uses or not names.isdisjoint(_names(_walk([loop.iter]))):
        return None
    return LoopInputs(names, subscripts, scans)


def _with_macros(names: set[str], macros: Mapping[str, nodes.Macro]) -> set[str]:
    """Replaces each macro's name by the names that it reads."""
    while more := set(_names(_walk(macros[name] for name in names & macros.keys()))) - names:
        names = names | more
    return names - macros.keys()


def _counts_to_end(items: nodes.Node, name: str) -> bool:
    match items:
        case nodes.Call(
            node=nodes.Name(name="range"),
            args=[_, nodes.Filter(name="length", node=counted)],
            dyn_args=None,
        ):
            return _is_named(counted, name)
    return False


def _is_named(node: nodes.Node | None, name: str) -> bool:
    return isinstance(node, nodes.Name) and node.name == name


def _names(found: Iterable[nodes.Node]) -> Iterator[str]:
    return (node.name for node in found if isinstance(node, nodes.Name | nodes.NSRef))


def _walk(roots: Iterable[nodes.Node]) -> Iterator[nodes.Node]:
    for root in roots:
        yield root
        yield from root.find_all(nodes.Node)
