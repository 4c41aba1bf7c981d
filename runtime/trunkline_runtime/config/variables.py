"""The environment variables that a configuration takes its secrets from."""

from typing import Any

import msgspec


def named_variables(section: Any) -> set[str]:
    """The values of all keys that end in `_env` or `_env_var`, at any depth."""
    if isinstance(section, dict):
        return set().union(*map(named_variables, section.values()))
    if not isinstance(section, msgspec.Struct):
        return set()
    table = msgspec.structs.asdict(section)
    own = {name for key, name in table.items() if key.endswith(("_env", "_env_var")) and name}
    return own | named_variables(table)
