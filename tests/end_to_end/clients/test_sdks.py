"""The official SDKs' own loops and streaming helpers, against the three processes.

Each asks for an effort that the template does not know, and must give the model's reasoning back to it.
"""

import concurrent.futures
import re

import agents
import anthropic
import openai
import pydantic
import pytest

from tests.end_to_end.clients.runs import saying
from tests.end_to_end.stack import ROOT, assert_each_reuses_the_last
from tests.inference.worker import TAGS
from trunkline_edge.http.error_responses import NO_THREADS

QUESTION = {"role": "user", "content": "Add."}


def add(a: int, b: int) -> str:
    """Adds two numbers."""
    return f"sum={a + b}"


class Add(pydantic.BaseModel):
    a: int
    b: int


@pytest.fixture(autouse=True)
def two_parallel_calls_and_an_answer(stack):
    calls = "\n".join(TAGS.call("add", {"a": a, "b": 2}) for a in (1, 40))
    stack.will_say(saying(f"Adding.\n{calls}"), saying("Done."))


def assert_the_loop_ran(stack):
    _, last = stack.prompts()
    assert "<think>\nHm.\n</think>\n\nAdding." in last and last.index("sum=3") < last.index("sum=42")
    # Anthropic's tool runner first asks for a thread, and sends the history when that is refused.
    assert_each_reuses_the_last([turn for turn in stack.turns() if turn["error"] != NO_THREADS])


@pytest.fixture
async def gpt(stack):
    async with openai.AsyncOpenAI(base_url=f"{stack.url}/v1", api_key="none", max_retries=0) as client:
        yield client


async def test_openais_responses_stream_continues_a_stored_response(stack, gpt):
    request = {"model": "scripted", "tools": [openai.pydantic_function_tool(Add, name="add")]}
    request["reasoning"] = {"effort": "high"}
    async with gpt.responses.stream(**request, input=[QUESTION]) as stream:
        first = await stream.get_final_response()
    results = [
        {
            "type": "function_call_output",
            "call_id": item.call_id,
            "output": add(**dict(item.parsed_arguments)),
        }
        for item in first.output
        if item.type == "function_call"
    ]
    async with gpt.responses.stream(**request, input=results, previous_response_id=first.id) as stream:
        assert (await stream.get_final_response()).output_text == "Done."
    assert_the_loop_ran(stack)


async def test_openais_chat_stream(stack, gpt):
    messages, tools = [QUESTION], [openai.pydantic_function_tool(Add, name="add")]
    for _ in range(2):
        async with gpt.chat.completions.stream(
            model="scripted", messages=messages, tools=tools, reasoning_effort="high"
        ) as stream:
            messages.append(message := (await stream.get_final_completion()).choices[0].message)
        messages += [
            {"role": "tool", "tool_call_id": call.id, "content": add(**dict(call.function.parsed_arguments))}
            for call in message.tool_calls or ()
        ]
    assert message.content == "Done."
    assert_the_loop_ran(stack)


def test_anthropics_streaming_tool_runner_and_its_exact_count(stack):
    request = {"model": "scripted", "messages": [QUESTION], "output_config": {"effort": "high"}}
    tool = anthropic.beta_tool(add)
    with anthropic.Anthropic(base_url=stack.url, api_key="none", max_retries=0) as client:
        runner = client.beta.messages.tool_runner(**request, tools=[tool], max_tokens=1000, stream=True)
        first, last = [stream.get_final_message() for stream in runner]
        count = client.messages.count_tokens(**request, tools=[tool.to_dict()])
    assert last.content[-1].text == "Done."
    assert count.input_tokens == first.usage.input_tokens + first.usage.cache_read_input_tokens
    assert_the_loop_ran(stack)


def chat_model(name, client):
    return agents.OpenAIChatCompletionsModel(name, client, should_replay_reasoning_content=lambda _: True)


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("model", [agents.OpenAIResponsesModel, chat_model])
async def test_the_agents_sdk(stack, gpt, model, is_streamed):
    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="Adder",
        instructions="Use the tool.",
        tools=[agents.function_tool(add)],
        model=model("scripted", gpt),
        model_settings=agents.ModelSettings(reasoning={"effort": "high"}),
    )
    if is_streamed:
        result = agents.Runner.run_streamed(agent, "Add.")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Add.")
    assert result.final_output == "Done."
    assert_the_loop_ran(stack)


def test_the_manuals_examples_run(stack, capsys):
    stack.will_say(saying("Hello."))
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/clients/other.md").read_text(), re.DOTALL)
    for example in examples:
        code = example.replace("http://127.0.0.1:8750", stack.url).replace("MODEL", "scripted")
        with concurrent.futures.ThreadPoolExecutor() as thread:  # `run_sync` leaves its event loop behind
            thread.submit(exec, code, {}).result()
    assert examples and capsys.readouterr().out == "Hello.\n" * len(examples)
