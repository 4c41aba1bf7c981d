"""Nothing is lost: reasoning and its state, images, searches, settings, finish reasons."""

import json

import pytest

from tests.edge.client import function
from tests.edge.upstreams.asking import call, calls_in, events_from, result, text_in, user
from tests.edge.upstreams.replies import Raw, Turn, call_chunk, chunk, ended, error, event, message, whole
from trunkline_protos.conversation_pb2 import Sampling
from trunkline_runtime.errors import InvalidRequest

READ = [function("read")]
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "high"}
SCREENSHOT = [user("Look."), call("c1"), call("c2"), result("c1", [IMAGE]), result("c2")]
CITATION = {
    "type": "url_citation",
    "url": "https://example.org",
    "title": "E",
    "start_index": 0,
    "end_index": 2,
}
SIGNATURE = {"google": {"thought_signature": "sig"}}


async def next_turn(edge, mock, first, model, then=None):
    """The upstream's second request, after the client has sent the first answer back."""
    mock.will(first, Turn("Done."))
    response = await edge.respond(True, model=model, tools=READ)
    results = [result(each["call_id"]) for each in calls_in(response)]
    await edge.respond(model=then or model, tools=READ, input=[user("Go."), *response["output"], *results])
    return mock.last


async def test_items_keep_one_id_and_their_state_goes_back_unchanged(edge, mock):
    turn = Turn("Reading.", [("read", {})], "A plan.", "gAAAA-sealed")
    sent = await next_turn(edge, mock, turn, "co-responses")
    summary = [{"type": "summary_text", "text": "A plan."}]
    assert sent["input"][1] == {"type": "reasoning", "summary": summary, "encrypted_content": "gAAAA-sealed"}
    assert [item["type"] for item in sent["input"][2:]] == [
        "message",
        "function_call",
        "function_call_output",
    ]
    assert sent["include"] == ["reasoning.encrypted_content"]


def detail(**fields):
    return {"type": "reasoning.text", "index": 0, **fields}


@pytest.mark.parametrize(
    ("chunks", "fields"),
    [
        ([chunk(reasoning_content="A "), chunk(reasoning_content="plan.")], {"reasoning_content": "A plan."}),
        ([chunk(reasoning="A plan.")], {"reasoning": "A plan."}),
        (
            [chunk(reasoning_text="A plan."), chunk(content="Reading."), chunk(reasoning_opaque="sealed")],
            {"reasoning_text": "A plan.", "reasoning_opaque": "sealed", "content": "Reading."},
        ),
        (
            [
                chunk(reasoning="A ", reasoning_details=[detail(text="A ", signature="")]),
                chunk(reasoning="plan.", reasoning_details=[detail(text="plan.")]),
                chunk(
                    reasoning_details=[detail(signature="s"), {"type": "reasoning.encrypted", "data": "d"}]
                ),
            ],
            {
                "reasoning": "A plan.",
                "reasoning_details": [
                    detail(text="A plan.", signature="s"),
                    {"type": "reasoning.encrypted", "data": "d"},
                ],
            },
        ),
    ],
)
async def test_chat_reasoning_returns_in_the_fields_that_brought_it(edge, mock, chunks, fields):
    first = Raw([*chunks, call_chunk(0, "c1", "read", "{}"), chunk("tool_calls")])
    _, assistant, _ = (await next_turn(edge, mock, first, "chat-1"))["messages"]
    assert assistant.pop("tool_calls")[0]["id"] == "c1"
    assert assistant == {"role": "assistant", "content": None} | fields


async def test_a_thought_signature_returns_on_its_call_and_a_foreign_call_gets_a_stand_in(edge, mock):
    calls = [call_chunk(0, "c1", "read", "{}", extra_content=SIGNATURE), call_chunk(1, "c2", "read", "{}")]
    sent = await next_turn(edge, mock, Raw([*calls, chunk("stop")]), "chat-1")
    assert [each.get("extra_content") for each in sent["messages"][1]["tool_calls"]] == [SIGNATURE, None]
    mock.will(
        whole([{"error": {"message": "Function call is missing a thought_signature"}}], 400), Turn("Ok.")
    )
    await edge.respond(model="chat-1", input=[user("Go."), call("c"), result("c")])
    assert "skip_thought" in json.dumps(mock.last["messages"][1]["tool_calls"])


@pytest.mark.parametrize(
    ("model", "then"), [("co-chat", "co-blind"), ("co-chat", "co-responses"), ("co-responses", "chat-1")]
)
async def test_sealed_state_does_not_follow_a_conversation_to_another_model(edge, mock, model, then):
    sent = await next_turn(edge, mock, Turn("", [("read", {})], "A plan.", "sealed"), model, then)
    assert not any(
        word in json.dumps(sent.get("messages") or sent["input"]) for word in ("opaque", "encrypted")
    )


async def test_refused_reasoning_is_dropped_once_and_newer_reasoning_is_kept(edge, mock):
    def turn(number, sealed):
        return [
            {"type": "reasoning", "summary": [], "encrypted_content": sealed},
            call(number),
            result(number),
        ]

    stale = error(400, "The encrypted content gAAA could not be verified.", "invalid_request_body")
    mock.will(stale, Turn("One."), Turn("Two."), stale, stale)
    history = [user("Go."), *turn("c1", "old")]
    assert text_in(await edge.respond(model="co-responses", input=history)) == "One."
    await edge.respond(model="co-responses", input=history + turn("c2", "new"))
    sealed = [[item.get("encrypted_content") for item in seen.body["input"]] for seen in mock.requests]
    assert [list(filter(None, each)) for each in sealed] == [["old"], [], ["new"]]
    refusal = await edge.refusal(400, model="co-responses", input=history + turn("c2", "new"))
    assert "could not be verified" in refusal["message"] and len(mock.requests) == 5


async def test_a_search_and_its_citations_reach_the_client_and_return(edge, mock):
    search = {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "q"}}
    events = [
        event("output_item.done", 0, item=search),
        event("output_text.delta", 1, delta="It"),
        event("output_text.annotation.added", 1, annotation=CITATION),
        event("output_item.done", 1, item=message("It is.", [CITATION, CITATION], phase="final_answer")),
    ]
    mock.will(Raw([*events, ended()]), Turn("Again."))
    found, answer = (await edge.respond(True, model="co-responses"))["output"]
    assert found["action"] == search["action"]
    assert (answer["content"][0]["text"], answer["content"][0]["annotations"]) == ("It is.", [CITATION] * 2)
    await edge.respond(model="co-responses", input=[user("Go."), found, answer, user("More.")])
    assert mock.last["input"][1] == search and mock.last["input"][2]["phase"] == "final_answer"


async def test_a_chat_citation_is_flattened(edge, mock):
    nested = {"type": "url_citation", "url_citation": {k: v for k, v in CITATION.items() if k != "type"}}
    mock.will(Raw([chunk(content="It is."), chunk("stop", annotations=[nested])]))
    assert (await edge.respond(model="chat-1"))["output"][0]["content"][0]["annotations"] == [CITATION]


async def test_an_image_in_a_result_reaches_a_model_that_sees_and_is_a_note_for_another(edge, mock):
    mock.will(*[Turn("Seen.")] * 3)
    await edge.respond(model="co-chat", input=SCREENSHOT)
    assert [each["role"] for each in mock.last["messages"]] == ["user", "assistant", "tool", "tool", "user"]
    assert mock.last["messages"][-1]["content"][1]["image_url"] == {
        "url": IMAGE["image_url"],
        "detail": "high",
    }
    await edge.respond(model="co-responses", input=SCREENSHOT)
    assert mock.last["input"][3]["output"] == [IMAGE]
    await edge.respond(model="co-blind", input=SCREENSHOT)
    assert "AAAA" not in json.dumps(mock.last) and "image was left out" in mock.last["messages"][2]["content"]


def roles(body):
    return " ".join(each["role"] for each in body["messages"])


MIDWAY = [
    *({"role": "system", "content": "A"}, {"role": "developer", "content": "B"}, user("Go."), user("Now.")),
    *(call("call_0123456789"), result("call_0123456789"), {"role": "developer", "content": "Plan."}),
]


@pytest.mark.parametrize(
    ("refusal", "request_fields", "is_fitted"),
    [
        (
            error(400, "chat-1 is not a multimodal model"),
            {"input": SCREENSHOT},
            lambda body: "AAAA" not in json.dumps(body),
        ),
        (
            error(500, "Jinja Exception: System message must be at the beginning."),
            {"input": MIDWAY},
            lambda body: roles(body) == "system user user assistant tool user",
        ),
        (
            error(400, "Conversation roles must alternate user/assistant/user/assistant/..."),
            {"input": MIDWAY},
            lambda body: roles(body) == "system user assistant tool assistant user",
        ),
        (
            error(400, "Tool call IDs should be alphanumeric strings with length 9!"),
            {"input": MIDWAY},
            lambda body: len(body["messages"][4]["tool_call_id"]) == 9,
        ),
        (
            error(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."),
            {"max_output_tokens": 99},
            lambda body: body.get("max_completion_tokens") == 99 and "max_tokens" not in body,
        ),
        (
            error(400, "Unrecognized request argument supplied: stream_options"),
            {},
            lambda body: "stream_options" not in body,
        ),
        (
            error(400, "'xhigh' is not one of [low, medium]", "invalid_reasoning_effort"),
            {"reasoning": {"effort": "xhigh"}},
            lambda body: body["reasoning_effort"] == "medium",
        ),
    ],
)
async def test_a_request_is_fitted_to_a_refusal_which_then_does_not_recur(
    edge, mock, refusal, request_fields, is_fitted
):
    mock.will(refusal, Turn("One."), Turn("Two."))
    for _ in range(2):
        await edge.respond(model="chat-1", **request_fields)
    assert [is_fitted(seen.body) for seen in mock.requests] == [False, True, True]


async def test_one_refused_effort_does_not_cost_later_requests_theirs(edge, mock):
    mock.will(error(400, "Invalid reasoning_effort."), Turn("One."), Turn("Two."))
    for effort in ("none", "high"):
        await edge.respond(model="chat-1", reasoning={"effort": effort})
    assert [seen.body.get("reasoning_effort") for seen in mock.requests] == ["none", None, "high"]


async def test_a_damaged_image_does_not_blind_the_model(edge, mock):
    mock.will(error(400, "You uploaded an unsupported image. Please make sure your image is valid."))
    assert "unsupported image" in (await edge.refusal(400, model="chat-1", input=SCREENSHOT))["message"]


async def test_every_sampling_setting_reaches_a_chat_upstream(config, mock):
    settings = {"temperature": 0, "top_p": 0.9, "top_k": 4, "min_p": 0.1, "stop": ["END"], "top_logprobs": 1}
    settings |= {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.1}
    chance = {"token": "é", "logprob": -0.5, "bytes": [195, 169]}
    choice = {"delta": {"content": "é"}, "logprobs": {"content": [chance | {"top_logprobs": [chance]}]}}
    mock.will(Raw([{"choices": [choice | {"finish_reason": "stop", "stop_reason": "END"}]}]))
    sampling = Sampling(**settings, seed=2**64 - 1, max_output_tokens=9)
    _, text, logprobs, end = await events_from(config, "gpt-5", sampling=sampling)
    assert (
        mock.last.items() >= (settings | {"seed": -1, "max_completion_tokens": 9, "logprobs": True}).items()
    )
    [token] = logprobs.logprobs.tokens
    assert (text.text, token.piece, token.top[0].logprob) == ("é", "é".encode(), -0.5)
    assert end.finish.stop_sequence == "END"


@pytest.mark.parametrize(("model", "name", "value"), [("resp-1", "seed", 0), ("co-chat", "top_k", 5)])
async def test_a_setting_that_cannot_be_honoured_is_refused_by_name(config, model, name, value):
    with pytest.raises(InvalidRequest, match=f"`{name}`"):
        await events_from(config, model, sampling=Sampling(presence_penalty=0, **{name: value}))


async def test_an_output_schema_goes_out_whole(edge, mock, either_wire):
    mock.will(Turn("{}"))
    wanted = {
        "name": "answer",
        "strict": True,
        "schema": {"type": "object", "properties": {"z": {}, "a": {}}},
    }
    await edge.respond(model=either_wire, text={"format": {"type": "json_schema", **wanted}})
    sent = mock.last["text"]["format"] if "text" in mock.last else mock.last["response_format"]["json_schema"]
    assert sent.items() >= wanted.items() and list(sent["schema"]["properties"]) == ["z", "a"]


async def test_a_content_filter_is_the_reason_given(edge, mock):
    filtered = ended("incomplete", output=[message("So")], incomplete_details={"reason": "content_filter"})
    mock.will(Raw([chunk(content="So"), chunk("content_filter")]), Raw([filtered]))
    for model in ("chat-1", "resp-1"):
        assert (await edge.respond(model=model))["incomplete_details"] == {"reason": "content_filter"}
