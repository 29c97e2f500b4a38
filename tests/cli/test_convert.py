"""`visum convert`'s files, and Ctrl-C in the commands that download without `visum.load`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from visum.checkpoint import gguf_writer

STALLED_DOWNLOAD = """
import concurrent.futures, sys, threading, visum.cli
from visum.checkpoint.hub import HubModel
def download(*_):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        stalled = pool.submit(threading.Event().wait)
        print(flush=True)
        stalled.result()
HubModel.download = download
sys.exit(visum.cli.main(sys.argv[1:]))
"""


@pytest.mark.parametrize("line", ["convert some/model", "info -m some/model", "verify --image a.png -m some/model"])
def test_ctrl_c_does_not_wait_for_a_download(line):
    if line.startswith("verify"):
        pytest.importorskip("transformers")
    with subprocess.Popen([sys.executable, "-c", STALLED_DOWNLOAD, *line.split()], stdout=subprocess.PIPE) as child:
        try:
            assert child.stdout.read(1) == b"\n"
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 130
        finally:
            child.kill()


def test_ctrl_c_while_writing_leaves_no_file(command, monkeypatch):
    before = set(Path().iterdir())

    def interrupt(*_):
        assert set(Path().iterdir()) > before
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(gguf_writer, "_converted", interrupt)
    assert command("convert", tiny.checkpoint("lfm2-vl")).status == 130
    assert set(Path().iterdir()) == before


STALLED_WRITE = """
import sys, time, visum.cli
from visum.checkpoint import gguf_writer
def stall(*_):
    print(flush=True)
    time.sleep(60)
gguf_writer._converted = stall
sys.exit(visum.cli.main(sys.argv[1:]))
"""


def test_sigterm_while_writing_leaves_no_file(tmp_path):
    (folder := tmp_path / "out").mkdir()
    words = "convert", tiny.checkpoint("lfm2-vl"), "--outfile", folder
    with subprocess.Popen([sys.executable, "-c", STALLED_WRITE, *words], stdout=subprocess.PIPE) as child:
        assert child.stdout.read(1) == b"\n"
        assert [path.suffix for path in folder.iterdir()] == [".partial"]
        child.terminate()
    assert (child.returncode, list(folder.iterdir())) == (143, [])


def test_the_file_of_a_killed_conversion_is_removed_and_that_of_a_running_one_is_not(command):
    abandoned, running = Path(".visum-0123.partial"), Path(".visum-4567.partial")
    abandoned.touch()
    running.touch()
    os.utime(abandoned, (0, 0))
    assert command("convert", tiny.checkpoint("lfm2-vl")).status == 0
    assert (abandoned.exists(), running.exists()) == (False, True)


@pytest.mark.parametrize(("first", "second"), [([], ["--mmproj"]), (["--mmproj"], [])])
def test_one_half_of_a_pair_does_not_replace_the_other(command, first, second):
    words = "convert", tiny.checkpoint("lfm2-vl"), "--outfile", "x.gguf"
    assert command(*words, *first).status == command(*words, *first).status == 0
    written = Path("x.gguf").read_bytes()
    done = command(*words, *second)
    assert (done.status, Path("x.gguf").read_bytes()) == (1, written)
    assert "a file of its own" in done.err


@pytest.mark.parametrize("outfile", ["new/", "new/x.gguf"])
def test_a_missing_folder_is_named_before_the_model_is_sought(command, outfile):
    done = command("convert", "missing", "--outfile", outfile)
    assert (done.status, Path("new").exists()) == (1, False)
    assert "there is no folder new." in done.err
