"""Reads tables of the configuration into their structs, and finds every error, with its place and advice."""

import contextlib
import difflib
import json
import re
import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

_Section = TypeVar("_Section", bound=msgspec.Struct)

_UNKNOWN_VALUE = re.compile(r"Invalid enum value .* - at `\$(.*)`")
_MISPLACED = " For Trunkline's own key of that name, move it to the top of the file, above any table."


def raise_all(errors: Iterable[str]) -> None:
    """Raises one ValueError with a line for each error, if there is any."""
    if message := "\n".join(errors):
        raise ValueError(message)


class TableReader:
    """Reads what is valid and leaves out the rest, so that one error hides no other."""

    def __init__(self, top_keys: Collection[str] = ()) -> None:
        """`top_keys` are the file's own. One that is added at its end lands in its last table."""
        self._top_keys = top_keys
        self.errors: list[str] = []
        # The top-level keys under which a whole table was left out.
        self.incomplete: set[str] = set()
        # The title and key of each value that was left out. Its absence is no further error.
        self._left_out: list[tuple[str, str]] = []

    @contextlib.contextmanager
    def collecting(self, title: str = "") -> Iterator[None]:
        """Notes each line of the block's ValueError."""
        try:
            yield
        except ValueError as error:
            for line in str(error).splitlines():
                line = f"{title}: {line}" if title else line
                if not any(where and where in line and f"`{key}`" in line for where, key in self._left_out):
                    self.errors.append(line)

    def read(
        self, table: dict[str, Any], section: type[_Section], path: Sequence[str] = ()
    ) -> _Section | None:
        title = f"[{'.'.join(path)}]" if path else ""
        kinds = {field.encode_name: field.type for field in msgspec.structs.fields(section)}
        values, wrong = {}, []
        for key, value in table.items():
            if key not in kinds:
                wrong += (close := difflib.get_close_matches(key.lower(), kinds, n=1))
                note = _MISPLACED if key in self._top_keys else ""
                self.errors.append(_unknown_key(key, value, close, kinds, title) + note)
                continue
            try:
                values[key] = self._value(value, kinds[key], [*path, key])
            except msgspec.ValidationError as error:
                wrong.append(key)
                self.errors.append(_wrong_value(error, key, section, title))
        self._left_out += [(title, key) for key in wrong]
        with self.collecting(title):
            return msgspec.convert({key: each for key, each in values.items() if each is not None}, section)
        self.incomplete.update(path[:1])
        return None

    def _value(self, value: Any, kind: Any, path: Sequence[str]) -> Any:
        """Reads a table, or each named table, on its own. Any other value may raise ValidationError."""
        section = next(filter(_is_section, (kind, *typing.get_args(kind))), None)
        if section is None or not isinstance(value, dict):
            return msgspec.convert(value, kind)
        if typing.get_origin(kind) is not dict:
            return self.read(value, section, path)
        tables, key = {}, ".".join(path)
        for name, entry in value.items():
            if not isinstance(entry, dict):
                self.errors.append(
                    f"`{name}` stands under [{key}]; each entry needs its own [{key}.NAME] table."
                )
            elif (table := self.read(entry, section, [*path, name])) is not None:
                tables[name] = table
        return tables


def read_table(table: dict[str, Any], section: type[_Section]) -> _Section:
    """Converts a table to its struct. Raises ValueError."""
    reader = TableReader()
    result = reader.read(table, section)
    if result is None or reader.errors:
        raise ValueError(" ".join(reader.errors))
    return result


def _is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _wrong_value(error: msgspec.ValidationError, key: str, section: type[msgspec.Struct], title: str) -> str:
    cause, _, inner = str(error).partition(" - at `$")
    message = f"{cause} - at `$.{key}{inner or '`'}"
    if unknown := _UNKNOWN_VALUE.fullmatch(message):
        values = _values(inspect.type_info(section), re.findall(r"\.(\w+)", unknown[1]))
        message += f". Known values: {', '.join(map(json.dumps, values))}."
    return f"{title}: {message}" if title else message


def _values(kind: inspect.Type, keys: Sequence[str]) -> list[object]:
    """The literal values that are allowed at this path of keys."""
    match kind:
        case inspect.LiteralType(values=values):
            return list(values)
        case inspect.UnionType(types=kinds):
            return [value for each in kinds for value in _values(each, keys)]
        case inspect.CollectionType(item_type=item) | inspect.DictType(value_type=item):
            return _values(item, keys)
        case inspect.StructType(fields=fields) if keys:
            named = (field.type for field in fields if field.encode_name == keys[0])
            return [value for each in named for value in _values(each, keys[1:])]
    return []


def _unknown_key(key: str, value: Any, close: Sequence[str], known: Iterable[str], title: str) -> str:
    if close:
        advice = f"Did you mean `{close[0]}`?"
    elif title and isinstance(value, dict):
        advice = 'Quote a name that has a dot, as in [models."qwen3.5"].'
    else:
        advice = f"The keys are {', '.join(known)}."
    return f"unknown key `{key}`{f' in {title}' if title else ''}. {advice}"
