"""`close` frees a model whatever still points at it, and ends its answers with an error."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tiny
from tiny.variants import copy

import visum

PICTURE = tiny.picture(60, 40)
ENDLESS = {"max_tokens": 10**6, "ignore_eos": True}


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_memory_files_and_threads_go_though_everything_is_still_referenced(backend, tmp_path):
    folder, threads = copy("lfm2-vl", tmp_path), set(threading.enumerate())
    with visum.load(folder, backend=backend, threads=2) as model:
        chat = model.chat()
        chat.ask("Read it.", [PICTURE], max_tokens=2)
        read, begun, unread = (model.stream("Talk.", **options) for options in ({"max_tokens": 2}, ENDLESS, ENDLESS))
        answer, _ = read.result(), next(begun)
        with pytest.raises(KeyboardInterrupt) as traceback:  # a notebook keeps the last one
            model.ask("Read it.", [PICTURE], progress=interrupt)
        states = [caches.prefixes._prefixes[0].state for caches in (model._caches, chat._caches)]
        pool = [model._host.engine] if backend == "cpu" else []
        references = list(map(weakref.ref, [model._encoder.executable, model._decoder.executable, *states, *pool]))
        del states, pool
        assert str(folder) in Path("/proc/self/maps").read_text()
    assert [reference() for reference in references] == [None] * len(references)
    assert str(folder) not in Path("/proc/self/maps").read_text()
    assert set(threading.enumerate()) <= threads
    assert traceback.tb and read.result() is answer
    assert model.cache_bytes == {"images": 0, "prefixes": 0}
    model.close()
    for use in (begun.result, unread.result, lambda: model.ask("Hi"), lambda: chat.ask("Hi")):
        with pytest.raises(visum.ModelError, match=f"{model.name} has been closed"):
            use()


def test_callers_at_any_stage_get_the_error_and_other_models_go_on():
    model, other = (visum.load(tiny.checkpoint("lfm2-vl"), threads=1, parallel=2) for _ in range(2))
    expected, asking = other.ask("Hi", max_tokens=3).logprobs, threading.Barrier(7)

    def ask(seed):
        model.ask("Hi", max_tokens=1)
        asking.wait()
        while True:
            model.ask("Read it.", [tiny.picture(200, 150, seed)], max_tokens=1 + 50 * seed, cache_prompt=False)

    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(ask, seed) for seed in range(6)]
        asking.wait()
        model.ask("Hi", max_tokens=5)
        model.close()
        faults = [future.exception(120) for future in futures]
    assert {(type(fault), "has been closed" in str(fault)) for fault in faults} == {(visum.ModelError, True)}
    assert other.ask("Hi", max_tokens=3, cache_prompt=False).logprobs == expected
