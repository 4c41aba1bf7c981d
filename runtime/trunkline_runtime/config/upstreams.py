"""`[upstreams.NAME]`."""

from typing import Annotated, Literal

import msgspec

from trunkline_runtime.config.models import MIN_CONTEXT


class UpstreamConfig(msgspec.Struct, frozen=True):
    kind: Literal["chat", "responses", "copilot"]
    base_url: str | None = None
    api_key_env: str | None = None
    models: tuple[str, ...] = ()
    context: Annotated[int, msgspec.Meta(ge=MIN_CONTEXT)] | None = None
    github_api_url: str | None = None
    tool_types: tuple[str, ...] | None = None
