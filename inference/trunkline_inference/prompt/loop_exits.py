"""Lets a template's search loops end once they have found what they look for.

Templates for engines without `break` set a flag, and then idle through the rest of the conversation: for each
message again, so that the time grows with the square of its length.
"""

from jinja2 import nodes


def add_loop_exits(tree: nodes.Template) -> None:
    """A pass that does nothing, for a reason that no later pass can change, becomes a `break`.

    That holds where the body is one `if`, whose test reads only variables from outside the loop.
    Its empty branch changes nothing, so every later pass would take the same one.
    """
    for loop in list(tree.find_all(nodes.For)):
        if loop.else_ or loop.test or loop.recursive or len(loop.body) != 1 or not _is_inert(loop.iter):
            continue
        branch = loop.body[0]
        targets = [loop.target, *loop.target.find_all(nodes.Name)]
        own = {"loop", *(target.name for target in targets if isinstance(target, nodes.Name))}
        if isinstance(branch, nodes.If) and _is_settled(branch.test, own):
            if not branch.body:
                branch.body = [nodes.Break(lineno=branch.lineno)]
            elif not branch.elif_ and not branch.else_:
                branch.else_ = [nodes.Break(lineno=branch.lineno)]


def _is_settled(test: nodes.Node, own: set[str]) -> bool:
    if isinstance(test, nodes.Name):
        return test.name not in own
    is_plain = isinstance(test, nodes.Not | nodes.And | nodes.Or | nodes.Getattr)
    return is_plain and all(_is_settled(child, own) for child in test.iter_child_nodes())


def _is_inert(items: nodes.Node) -> bool:
    """Whether going through these items changes nothing. A variable may hold a generator, which would."""
    if isinstance(items, nodes.Call):
        return isinstance(items.node, nodes.Name) and items.node.name == "range"
    return isinstance(items, nodes.Getitem) and isinstance(items.arg, nodes.Slice)
