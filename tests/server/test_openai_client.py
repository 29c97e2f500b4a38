"""The official client, checking every reply against its own types."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import pytest
import tiny
from server.harness import load, parts, serving

openai = pytest.importorskip("openai")
pydantic = pytest.importorskip("pydantic")


@contextmanager
def connected(name="smolvlm", **settings):
    with (
        serving(load(name), **settings) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", max_retries=0, _strict_response_validation=True) as c,
    ):
        yield c


def ask(client, case, stream=False):
    request = {"model": "any", "messages": [{"role": "user", "content": parts(case.prompt)}], "logprobs": True}
    request["max_completion_tokens"] = len(case.output_ids)
    if stream:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.until_done().current_completion_snapshot
    else:
        reply = client.chat.completions.create(**request)
    tokens, usage = reply.choices[0].logprobs.content, reply.usage
    assert [token.id for token in tokens] == case.output_ids
    assert [token.logprob for token in tokens] == pytest.approx(case.logprobs, abs=2e-3)
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(case.prompt_ids), len(case.output_ids))
    assert usage.prompt_tokens_details.image_tokens == case.image_tokens
    return reply


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl", "llava-1.5", "locate-anything"])
def test_reference_answers_alone_streamed_cached_and_from_six_threads(name):
    cases = tiny.cases(name)
    with connected(name) as client:
        for case in cases:
            alone, streamed = ask(client, case), ask(client, case, stream=True)
            assert (streamed.choices[0].message.content or "") == alone.choices[0].message.content
            assert streamed.choices[0].finish_reason == alone.choices[0].finish_reason
            assert streamed.usage.prompt_tokens_details.cached_tokens >= case.image_tokens
    with connected(name) as client, ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda index: ask(client, cases[index % len(cases)], index % 2), range(12)))


def test_parsing_into_a_pydantic_model():
    class Receipt(pydantic.BaseModel):
        currency: Literal["EUR", "GBP"]
        paid: bool

    with connected() as client:
        messages = [{"role": "user", "content": "Read it."}]
        reply = client.chat.completions.parse(model="any", messages=messages, response_format=Receipt)
    assert reply.choices[0].message.parsed.currency in ("EUR", "GBP")


def test_models_and_errors():
    with connected(alias="org/reader", api_keys=("key",)) as client:
        assert [model.id for model in client.models.list()] == [client.models.retrieve("org/reader").id]
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("other")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with pytest.raises(openai.BadRequestError) as caught:
            client.chat.completions.create(
                model="a", messages=[{"role": "user", "content": "Hi"}], top_p=2, stream=True
            )
        assert (caught.value.param, caught.value.type) == ("top_p", "invalid_request_error")
