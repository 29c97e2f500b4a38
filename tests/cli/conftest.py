import json
import os
import sys
from types import SimpleNamespace

import pytest
import tiny
from PIL import Image

import visum
from visum.cli import main


@pytest.fixture(autouse=True)
def pictures(tmp_path, monkeypatch):
    """a.png and b.png, in the working folder."""
    monkeypatch.chdir(tmp_path)
    made = tiny.picture(90, 70), tiny.picture(60, 110, 1)
    for name, pixels in zip(("a.png", "b.png"), made, strict=True):
        Image.fromarray(pixels).save(name)
    return made


@pytest.fixture(scope="module")
def model():
    return visum.load(tiny.checkpoint("lfm2-vl"), cache_mb=0)


@pytest.fixture
def command(capsys):
    """Runs `visum` in this process."""

    def call(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as leaving:
            status = leaving.code
        return SimpleNamespace(status=status, **capsys.readouterr()._asdict())

    return call


@pytest.fixture
def answers(command):
    """What a short `visum run --json` prints, on the tiny LFM2-VL unless -m says otherwise."""

    def call(*words):
        done = command("run", "-m", tiny.checkpoint("lfm2-vl"), "-n", 3, "--json", *words)
        assert done.status == 0, done.err
        return [json.loads(line) for line in done.out.splitlines()]

    return call


@pytest.fixture
def process():
    """The words that start a subcommand in a process of its own."""
    return lambda name, *words: [sys.executable, "-m", "visum", name, "-m", str(tiny.checkpoint("lfm2-vl")), *words]


@pytest.fixture
def terminal(process):
    """Starts a subcommand on a pseudo-terminal."""
    pexpect = pytest.importorskip("pexpect")
    children = []

    def spawn(*words):
        program, *rest = process(*words)
        children.append(pexpect.spawn(program, rest, encoding="utf-8", timeout=90, env=os.environ | {"TERM": "xterm"}))
        return children[-1]

    yield spawn
    for child in children:
        child.close(force=True)
