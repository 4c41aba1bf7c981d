import pytest

from tests.edge.client import error_of
from tests.edge.upstreams.replies import whole


async def embed(edge, mock, *entries):
    mock.overrides["/v1/embeddings"] = whole({"data": entries, "usage": {"total_tokens": 7}})
    return await edge.http.post("/v1/embeddings", json={"model": "resp-1", "input": ["a", "b"]})


async def test_vectors_come_in_the_inputs_order_however_they_were_sent(edge, mock):
    answer = (await embed(edge, mock, {"index": 1, "embedding": "AACAPw=="}, {"embedding": [0.5]})).json()
    assert [entry["embedding"] for entry in answer["data"]] == [[0.5], [1]]
    assert answer["usage"]["prompt_tokens"] == 7


@pytest.mark.parametrize(
    "second",
    [{"index": 0, "embedding": [1]}, {"index": 1, "embedding": [1, 2]}, {"index": 1, "embedding": "AA=="}],
)
async def test_vectors_that_do_not_match_the_inputs_fail_the_request(edge, mock, second):
    assert error_of(await embed(edge, mock, {"embedding": [1]}, second), 502)["code"] == "upstream_failed"
