"""Continuous batching on the native back end. Work is counted in steps, never timed."""

import gc
import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny

import visum
from visum.backends.cpu import executable
from visum.engine.request import Phase

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ENDLESS = {"ignore_eos": True, "max_tokens": 10_000}


def load(name="smolvlm", **settings):
    return visum.load(tiny.checkpoint(name), **{"backend": "cpu", "precision": "exact", "threads": 1} | settings)


def bits(answer):
    return answer.output_ids, answer.logprobs


def mixed_requests():
    pictures = [tiny.picture(90 + 40 * seed, 120, seed) for seed in range(3)]
    prompts = [[picture, text] for picture in pictures for text in ("What is it?", "Read it all. " * 12)]
    prompts += ["Count to 9.", "word " * 150, ["Compare ", pictures[0], " and ", pictures[1]]]
    return [
        (prompt, {"max_tokens": 6 + 2 * index, "temperature": index % 2, "seed": index})
        for index, prompt in enumerate(prompts)
    ]


@pytest.fixture
def short_slices(monkeypatch):
    """Native code pauses whenever it can, as it does in a large model's long passes."""
    monkeypatch.setattr(executable, "SLICE_SECONDS", 1e-9)


@pytest.fixture
def restless_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def record_steps(model, monkeypatch):
    steps, step = [], model._decoder.step

    def recording(spans):
        steps.append([span.rows for span in spans])
        return step(spans)

    monkeypatch.setattr(model._decoder, "step", recording)
    return steps


@pytest.mark.parametrize("cache_mb", [0, 64])
@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl", "locate-anything"])
def test_answers_are_bit_equal_alone_and_in_company(name, cache_mb):
    requests = mixed_requests()
    alone = load(name, cache_mb=0)
    expected = [bits(alone.ask(prompt, **options)) for prompt, options in requests]
    model = load(name, parallel=5, cache_mb=cache_mb, threads=2)
    streams = []
    for prompt, options in requests * 2:
        streams.append(model.stream(prompt, **options))
        if len(streams) % 3 == 0:
            next(streams[-2])
    assert [bits(stream.result()) for stream in streams] == expected * 2


@pytest.mark.parametrize("name", ["smolvlm", "lfm2-vl"])
def test_threads_that_read_close_and_drop_streams_disturb_nobody(name, short_slices, restless_threads):
    requests = mixed_requests()
    model = load(name, parallel=3, cache_mb=1)
    expected = [bits(model.ask(prompt, **options)) for prompt, options in requests]

    def client(seed):
        choices = random.Random(seed)
        for _ in range(8):
            index, fate = choices.randrange(len(requests)), choices.choice(["read", "read", "close", "drop"])
            stream = model.stream(requests[index][0], **requests[index][1])
            if fate == "read":
                assert bits(stream.result()) == expected[index]
            else:
                read = [piece.token.id for piece in itertools.islice(stream, choices.randrange(3))]
                assert read == expected[index][0][: len(read)]
            if fate == "close":
                stream.close()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(client, range(6), timeout=300))
    gc.collect()
    model.ask("Hello", max_tokens=2)
    assert not model._engine.scheduler.active and not model._engine.scheduler.waiting


def test_streams_share_steps(monkeypatch):
    model = load()
    steps = record_steps(model, monkeypatch)
    streams = [model.stream(f"Question {n}", max_tokens=20, ignore_eos=True, speculate=False) for n in range(4)]
    assert [len(stream.result().output_ids) for stream in streams] == [20] * 4
    assert steps[1:] == [[1, 1, 1, 1]] * 19


def test_a_stream_advances_through_a_long_encode(short_slices):
    model = load()
    talker = model.stream("Talk.", **ENDLESS)
    next(talker)
    written = []

    def watch(stage, _share):
        if stage == "encode":
            written.append(len(talker._request.writer.ids))

    model.ask([tiny.picture(700, 530), "Read it."], max_tokens=1, progress=watch)
    assert len(set(written)) >= 4


def test_a_long_prompt_is_read_in_short_chunks_beside_a_stream(monkeypatch):
    model = load(context=4096)
    talker = model.stream("Talk.", **ENDLESS)
    next(talker)
    steps = record_steps(model, monkeypatch)
    answer = model.ask("word " * 200, max_tokens=1)
    assert all(talking == 1 and chunk <= 64 for talking, chunk in steps)
    assert sum(chunk for _, chunk in steps) == len(answer.prompt_ids) - answer.cached_tokens > 200


def test_a_short_prompt_does_not_wait_for_a_long_one():
    model = load(context=8192)
    long = model.stream("word " * 700, max_tokens=1)
    next(model.stream("Hello", max_tokens=1))
    assert long._request.prompt_rows_left > 0


def test_one_picture_does_not_wait_for_all_of_another_requests():
    model = load(context=8192)
    album = model.stream([*(tiny.picture(300, 40, seed) for seed in range(6)), "Compare."], max_tokens=1)
    next(model.stream([tiny.picture(300, 40, 9), "Read it."], max_tokens=1))
    assert album._request.next_image() is not None


def test_slots_go_in_order_and_closing_frees_one_at_once():
    model = load(parallel=1)
    first, second, third, fourth = (model.stream(f"Question {number}", **ENDLESS) for number in range(4))
    next(first)
    second.close()
    first.close()
    assert list(second) == []
    next(third)
    assert fourth._request.phase is Phase.WAIT
    with pytest.raises(visum.RequestError, match="stopped before its end"):
        first.result()


def test_closing_wakes_a_reader_that_waits_for_a_slot():
    model = load(parallel=1)
    running, waiting = model.stream("Talk.", **ENDLESS), model.stream("Wait.")
    with ThreadPoolExecutor() as pool:
        reading = pool.submit(list, waiting)
        next(running)
        waiting.close()
        assert reading.result(60) == []


def test_a_dropped_stream_frees_its_slot(monkeypatch):
    model = load(parallel=1)
    next(model.stream("Talk.", **ENDLESS))
    gc.collect()
    steps = record_steps(model, monkeypatch)
    model.ask("Hello", max_tokens=3, ignore_eos=True)
    assert len(steps) == 3


def test_one_requests_fault_is_raised_only_to_its_reader(monkeypatch):
    model = load()
    expected = bits(model.ask("Hello", max_tokens=8))
    faulty, healthy = model.stream("Other", max_tokens=8), model.stream("Hello", max_tokens=8)
    monkeypatch.setattr(faulty._request.writer, "choose", lambda _: 1 / 0)
    assert bits(healthy.result()) == expected
    with pytest.raises(ZeroDivisionError):
        faulty.result()


def test_ctrl_c_in_one_reader_ends_only_its_own_answer():
    model, options = load(), {"ignore_eos": True, "max_tokens": 30}
    other = model.stream("Two", **options)
    next(other)

    def interrupt(*_):
        raise KeyboardInterrupt

    interrupted = model.stream([tiny.picture(200, 120), "word " * 200], progress=interrupt, **ENDLESS)
    with pytest.raises(KeyboardInterrupt):
        next(interrupted)
    assert bits(other.result()) == bits(load().ask("Two", **options))
    assert not model._engine.scheduler.active
