"""No PDF can stall or end the process, and no worker outlives it."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from media.samples import drawn, make_pdf, nested_forms, stream

from visum.errors import ImageError
from visum.media import pdf
from visum.media.pages import Document, read_pages

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="memory limits and /proc are Linux's")

# Minutes of drawing in little memory: a large page that is shaded over and over.
SLOW = make_pdf(
    page="/MediaBox[0 0 999 999]/Resources<</Shading<</S<</ShadingType 1/ColorSpace/DeviceGray/Function 3 0 R"
    "/Matrix[999 0 0 999 0 0]>>>>>>",
    extra=[stream("{mul sin}", "/FunctionType 4/Domain[0 1 0 1]/Range[0 1]")],
    content="/S sh " * 5000,
)


def good_page_is_drawn():
    return np.array_equal(next(read_pages(make_pdf(), dpi=72)), drawn(1))


def wait_for(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_a_page_that_fills_memory():
    with pytest.raises(ImageError, match=r"^page 1 of bomb\.pdf cannot be drawn: it needs more memory"):
        Document(nested_forms(8), "bomb.pdf").render(1)
    assert good_page_is_drawn()


def test_a_page_that_takes_too_long(monkeypatch):
    with Document(SLOW, "slow.pdf") as document, monkeypatch.context() as patch:
        patch.setattr(pdf, "MAX_SECONDS", 0.3)
        with pytest.raises(ImageError, match=r"^page 1 of slow\.pdf cannot be drawn: it takes over 0.3 s"):
            document.render(1, 72)
        assert document.text_layer(1) == ""


def test_a_slow_page_holds_up_no_other_and_can_be_aborted():
    with Document(SLOW) as document, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(document.render, 1)
        wait_for(lambda: document._pdf._worker)
        assert good_page_is_drawn() and not slow.done()
        document.abort()
        with pytest.raises(ImageError, match="stopped"):
            slow.result(10)
    assert good_page_is_drawn()


def test_a_worker_that_was_killed_between_pages_is_replaced():
    with Document(make_pdf(2)) as document:
        for worker in pdf._WORKERS._idle:
            worker.kill()
            wait_for(lambda worker=worker: not worker.alive)
        np.testing.assert_array_equal(document.render(2, 72), drawn(2))


# It has no `if __name__ == "__main__"`, so a worker that imported it would print as well.
SCRIPT = """
import os, sys, threading, time
from visum.media import pdf
from visum.media.pages import Document

good, slow = (Document(name) for name in sys.argv[1:])
before = good.render(1)
if (child := os.fork()) == 0:
    sys.exit(0 if (Document(sys.argv[1]).render(1) == before).all() else 1)
assert os.waitpid(child, 0)[1] == 0 and pdf._WORKERS._idle[0].alive and (good.render(1) == before).all()
slow._pdf.size = lambda *_: (999, 999)  # so that its only call is the long one
threading.Thread(target=slow.render, args=[1]).start()
while not slow._pdf._worker:
    time.sleep(0.01)
good.render(1)
print(slow._pdf._worker._process.pid, pdf._WORKERS._idle[0]._process.pid, "pypdfium2" in sys.modules, flush=True)
"""


def test_workers_survive_a_fork_and_die_with_their_parent(tmp_path):
    files = {"script.py": SCRIPT.encode(), "good.pdf": make_pdf(), "slow.pdf": SLOW}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with subprocess.Popen([sys.executable, *(tmp_path / name for name in files)], stdout=subprocess.PIPE) as parent:
        try:
            *workers, loaded_pdfium = parent.stdout.readline().decode().split()
            assert len(set(workers)) == 2 and all(map(running, workers)) and loaded_pdfium == "False"
        finally:
            os.kill(parent.pid, signal.SIGKILL)
    wait_for(lambda: not any(map(running, workers)))
