"""A strict upstream on loopback. It is a plain server under /v1, Anthropic under /anthropic, and Copilot."""

import asyncio
import contextlib
import json
import re
import time
from dataclasses import dataclass

from aiohttp import web

from tests.edge.upstreams.messages.mock_claude import MockClaude, claude_error
from tests.edge.upstreams.replies import CUT, HANG, Raw, Turn, error, whole
from tests.edge.upstreams.strictness import Refused, check_chat, check_responses

KEY = "sk-upstream-key"
# An OAuth app's token, as `gh auth token` prints. Copilot takes it, and GitHub does not exchange it.
GITHUB_TOKEN = "gho_the_users_token"
APPROVED_APP_TOKEN, OWN_APP_TOKEN, PERSONAL_TOKEN = (
    "ghu_approved_app",
    "ghu_own_app",
    "github_pat_fine_grained",
)
CHAT, RESPONSES, MESSAGES = "/chat/completions", "/responses", "/v1/messages"


def _listed(name, endpoints, kind="chat", policy="enabled", **supports):
    limits = {"max_prompt_tokens": 90_000, "max_context_window_tokens": 128_000, "max_output_tokens": 4096}
    capabilities = {"type": kind, "limits": limits, "supports": {"tool_calls": True, **supports}}
    entry = {"id": name, "policy": {"state": policy}, "capabilities": capabilities}
    return entry | ({"supported_endpoints": endpoints} if endpoints else {})


COPILOT_MODELS = {
    entry["id"]: entry
    for entry in (
        _listed("co-responses", [RESPONSES], vision=True, reasoning_effort=["low", "medium", "high"]),
        _listed("co-chat", [CHAT], vision=True),
        _listed("co-blind", [CHAT]),
        _listed("co-unlabelled", None),
        _listed("co-socket", ["ws:/responses"]),
        _listed("claude-opus-5.5", [CHAT, MESSAGES], vision=True, reasoning_effort=["low", "medium", "high"]),
        _listed("claude-haiku-4.5", [CHAT, MESSAGES]),
        _listed("claude-sonnet-4.6", [CHAT]),
        _listed("gpt-9", [RESPONSES]),
        _listed("gemini-9", [CHAT]),
        _listed("co-disabled", [CHAT], policy="disabled"),
        _listed("co-embedding", None, kind="embeddings"),
    )
}


@dataclass
class Seen:
    path: str
    headers: dict
    body: dict


class MockUpstream:
    def __init__(self):
        self.url = ""
        # Each is a Turn, a Raw, or an async function of the body that gives one.
        self.script = []
        self.requests = []
        # What it refused of its own accord. A test fails unless it clears this.
        self.refusals = []
        # Answers that replace the usual ones, by path.
        self.overrides = {}
        self.models = [{"id": "chat-1", "max_model_len": 32_768}, {"id": "resp-1"}, {"id": "unmatched"}]
        self.tool_types = {"function", "web_search_preview"}
        self.claude = MockClaude()
        # The fields that its Chat Completions takes beyond the usual ones.
        self.known_fields = set()
        self.refresh_in = 1500
        self.num_exchanges = 0
        self.valid_tokens = set()
        self.polls = []
        self.client_left = asyncio.Event()

    def will(self, *replies):
        self.script += replies

    @property
    def last(self):
        return self.requests[-1].body

    @contextlib.asynccontextmanager
    async def running(self, port=0):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=256).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        reply = self.overrides.get(request.path_qs) or self.overrides.get(request.path)
        reply = reply or await self._reply(request)
        response = web.StreamResponse(status=reply.status, headers=reply.headers)
        await response.prepare(request)
        for piece in reply.pieces:
            if piece is CUT:
                request.transport.close()
                break
            if piece is HANG:
                try:
                    await asyncio.Future()
                finally:
                    self.client_left.set()
            elif callable(piece):
                await piece()
            else:
                await response.write(
                    piece if isinstance(piece, bytes) else f"data: {json.dumps(piece)}\n\n".encode()
                )
        return response

    async def _reply(self, request):
        root, _, path = request.path[1:].partition("/")
        if root in ("login", "copilot_internal"):
            return await self._github(request)
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if root == "anthropic" and request.headers.get("x-api-key") != KEY:
            return claude_error(401, "authentication_error", "invalid x-api-key")
        if path == "v1/models" and "anthropic-version" in request.headers:
            return self.claude.list(request.query)
        if root == "copilot" and token == PERSONAL_TOKEN:
            return Raw([b"bad request: Personal Access Tokens are not supported for this endpoint"], 400, {})
        if token not in ({GITHUB_TOKEN, OWN_APP_TOKEN, *self.valid_tokens} if root == "copilot" else {KEY}):
            return error(401, f"Incorrect API key provided: {token}", "invalid_api_key")
        if path == "models":
            return whole({"data": list(COPILOT_MODELS.values()) if root == "copilot" else self.models})
        body = await request.json()
        self.requests.append(
            seen := Seen(
                request.path if root == "api" else f"/{path}",
                {k.lower(): v for k, v in request.headers.items()},
                body,
            )
        )
        if root == "api":  # Ollama's own
            return self.script.pop(0)
        try:
            if root == "copilot":
                _check_copilot(seen)
            if seen.path == MESSAGES:
                self.claude.accept(seen)
            elif seen.path == CHAT:
                check_chat(body, self.known_fields)
                if "claude-" in body["model"]:
                    self.claude.accept_chat(body, "copilot_" * (root == "copilot") + "cache_control")
            else:
                check_responses(body, self.tool_types)
        except Refused as refusal:
            self.refusals.append(f"{refusal.code}: {refusal}")
            if seen.path == MESSAGES:
                return claude_error(400, refusal.code, str(refusal))
            return error(400, str(refusal), refusal.code)
        reply = self.script.pop(0)
        reply = await reply(body) if callable(reply) else reply
        if isinstance(reply, Turn) and seen.path == MESSAGES:
            return self.claude.answer(body, reply)
        return (
            (reply.chat() if seen.path == CHAT else reply.responses()) if isinstance(reply, Turn) else reply
        )

    async def _github(self, request):
        if request.path.startswith("/login"):
            body = await request.json()
            assert body["client_id"] == "our-app" and request.headers["accept"] == "application/json"
            if request.path == "/login/device/code":
                code = {"device_code": "device-1", "user_code": "WXYZ-1234", "interval": 0, "expires_in": 60}
                return whole(code | {"verification_uri": f"{self.url}/device"})
            assert body["device_code"] == "device-1" and body["grant_type"].endswith(":device_code")
            return self.polls.pop(0)
        token = request.headers.get("authorization", "").removeprefix("token ")
        if token not in (GITHUB_TOKEN, APPROVED_APP_TOKEN, OWN_APP_TOKEN, PERSONAL_TOKEN):
            return whole({"message": "Bad credentials"}, 401)
        address = {"endpoints": {"api": f"{self.url}/copilot"}}
        if request.path == "/copilot_internal/user":
            premium = {"entitlement": 300, "remaining": 120, "percent_remaining": 40.0}
            snapshots = {"chat": {"unlimited": True}, "premium_interactions": premium}
            plan = {"copilot_plan": "individual", "quota_reset_date": "2027-02-01"}
            return whole({**plan, "quota_snapshots": snapshots, **address})
        if token == GITHUB_TOKEN:
            return whole({"message": "Not Found"}, 404)
        if token != APPROVED_APP_TOKEN:
            return whole({"message": "Resource not accessible by integration"}, 403)
        self.num_exchanges += 1
        self.valid_tokens.add(token := f"tid={self.num_exchanges};copilot-secret")
        times = {"expires_at": int(time.time()) + 1800, "refresh_in": self.refresh_in}
        return whole({"token": token, **times, **address})


def _check_copilot(seen):
    body, model = seen.body, COPILOT_MODELS[seen.body["model"]]
    supports = model["capabilities"]["supports"]
    if seen.path not in model.get("supported_endpoints", [RESPONSES]):
        raise Refused("unsupported_api_for_model", f"The model is not accessible via {seen.path}")
    if seen.headers.get("x-initiator") not in ("user", "agent") or "editor-version" not in seen.headers:
        raise Refused("missing_header", "A header is missing")
    text = json.dumps(body | {"tools": None})  # a tool may have a parameter for an image
    if not body.get("tools") and re.search(r'"(tool_call_id|tool_use_id|call_id)": ', text):
        raise Refused("invalid_request_body", "Bad Request")
    has_image = '"image_url"' in text or '"type": "image"' in text
    if has_image != ("copilot-vision-request" in seen.headers) or (has_image and not supports.get("vision")):
        raise Refused("missing_header", "The vision header does not fit the request")
    effort = body.get("reasoning_effort") or body.get("reasoning", {}).get("effort")
    if effort and effort not in supports.get("reasoning_effort", ()):
        raise Refused("invalid_reasoning_effort", "That effort is not supported")
