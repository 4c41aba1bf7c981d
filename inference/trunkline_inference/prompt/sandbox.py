"""Jinja's sandbox, with its checks unchanged but not repeated."""

from typing import Any

from jinja2.exceptions import SecurityError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))


class Sandbox(ImmutableSandboxedEnvironment):
    """Most of a render's time goes to reading attributes, so this remembers which of them are safe."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._safe: set[tuple[type, str]] = set()

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if (type(obj), attr) in self._safe:
            return True
        is_safe = super().is_safe_attribute(obj, attr, value)
        # The verdict depends only on the type and the name. A request's text can make any number of names.
        if is_safe and len(self._safe) < 1000:
            self._safe.add((type(obj), attr))
        return is_safe

    def getattr(self, obj: Any, attribute: str) -> Any:
        # Jinja gives the same item, but only after it has caught an AttributeError.
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class TemplateNamespace(Namespace):
    """Refuses names that start with an underscore, as transformers does.

    Jinja calls methods such as `__html__` without the sandbox's checks, so a template must not define them.
    """

    def __init__(self, /, *args: Any, **values: Any) -> None:
        super().__init__()
        self._members: dict[str, Any] = {}
        for name, value in dict(*args, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"A namespace cannot hold {name!r}.")
        super().__setitem__(name, value)
        members_of(self)[name] = value


def members_of(namespace: TemplateNamespace) -> dict[str, Any]:
    """A namespace cannot have this as a method, since it takes any attribute for a member."""
    members: dict[str, Any] = object.__getattribute__(namespace, "_members")
    return members
