"""The examples in the docs run as they are written, and the links lead somewhere.

The working folder holds tiny models under the names that the examples use, so the answers mean nothing.
"""

import contextlib
import itertools
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import tiny
from markdown_it import MarkdownIt
from PIL import Image

import visum
from visum.cli import build_parser, main
from visum.cli.read import DEFAULT_MODEL
from visum.documents import recipes

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(f"docs/{page.name}" for page in ROOT.glob("docs/*.md"))]
TESTED_ELSEWHERE = "docs/adding-a-model.md"  # by tests/families/test_outside.py
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STAND_IN = recipes.Recipe("stand-in", (None, "Read."), lambda _: True, options={"grammar": 'root ::= "Text"'})
NOT_RUN = {
    r"pip install": "installs packages",
    r"^python benchmarks/|^visum bench": "is a benchmark",
    r"^tools/|^\.ci/": "runs other tests",
    r"--device (cuda|mps)": "needs a GPU",
    r"^visum serve": "takes a fixed port and never ends; tests/server/test_command.py starts it",
    r"--ray|import ray": "needs a cluster; tests/batch/test_ray.py starts one",
    r"from docling\.": "needs Docling; tests/server/test_text.py sends its requests",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*non-commercial")


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse((ROOT / page).read_text(encoding="utf-8"))


def blocks(page, language):
    return [token.content for token in tokens(page) if token.type == "fence" and token.info == language]


def pages_with(language):
    return [page for page in PAGES if page != TESTED_ELSEWHERE and blocks(page, language)]


def runnable(example):
    return not any(re.search(pattern, example) for pattern in NOT_RUN)


def commands(block):
    """Each command's text and words, without the optional parts of a synopsis."""
    text = ""
    for line in re.sub(r" \[--[^\]]*\]", "", block.replace("\\\n", "")).splitlines(keepends=True):
        text += line
        try:
            words = shlex.split(text, comments=True)
        except ValueError:  # a quotation goes on in the next line
            continue
        if words:
            yield text, words
        text = ""
    assert not text, "a quotation is never closed"


@pytest.fixture
def example_files(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # A tiny model reads every page badly, which would be an error and take three attempts.
    monkeypatch.setitem(recipes.RECIPES, "granite-docling", STAND_IN)
    monkeypatch.setattr("visum.documents.reader.missing_share", lambda *_: 0)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copytree(tiny.checkpoint("smolvlm"), SMOLVLM)
    shutil.copytree(tiny.checkpoint("smolvlm"), DEFAULT_MODEL)
    for name in ("MODEL", "nvidia/LocateAnything-3B"):
        shutil.copytree(tiny.checkpoint("locate-anything"), name)
    text, mmproj = tiny.gguf_pair("smolvlm", "q8_0")
    for source, name in ((text, "model.gguf"), (text, "model-q8_0.gguf"), (mmproj, "mmproj-q8_0.gguf")):
        shutil.copy(source, name)
    for name in ("table.jpg", "screen.png", "report.pdf", "scans/a.pdf", "receipts/may/a.jpg", "photos/a.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(tiny.picture(60, 40)).save(name)
    if page == "docs/video.md":
        from tiny import clips, videos

        shutil.copytree(videos.checkpoint("smolvlm2"), "HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
        Path("clip.mp4").write_bytes(clips.lossless(40, 10, 60, 40))


@pytest.mark.parametrize("page", pages_with("sh"))
def test_shell_examples(page, example_files):
    for text, words in (command for block in blocks(page, "sh") for command in commands(block)):
        words[0] = words[0].removeprefix(".venv/bin/")
        command = list(itertools.dropwhile(lambda word: re.match(r"[A-Z_]+=", word), words))
        if command[0] == "visum":
            build_parser().parse_args(command[1:])
        if not runnable(shlex.join(command)):
            continue
        if command[:2] == ["visum", "verify"]:
            pytest.importorskip("transformers", reason="needs the verify extra")
        if words[0] == "visum":  # with variables set before it, it needs the shell
            assert main(words[1:]) == 0, text
        elif shutil.which(words[0]) or words[0] != "jq":
            subprocess.run(text, shell=True, check=True)


@pytest.mark.parametrize("page", pages_with("python"))
def test_python_examples(page, example_files):
    """A page's examples continue one another, and may take `visum` and `model` for granted."""
    names = {"visum": visum, "model": visum.load(SMOLVLM)}
    with contextlib.ExitStack() as resources:
        for block in filter(runnable, blocks(page, "python")):
            if "openai" in block:
                pytest.importorskip("openai")
                from server.harness import serving

                url = resources.enter_context(serving(names["model"])).url
                block, replaced = re.subn(r"http://127\.0\.0\.1:8080", url, block)
                assert replaced
            exec(compile(block, page, "exec"), names)


def anchors(page):
    """As GitHub makes them from headings."""
    parsed = tokens(page)
    titles = [parsed[index + 1].content for index, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_resolve(page):
    broken = []
    for child in (child for token in tokens(page) for child in token.children or ()):
        link = urlsplit(child.attrs.get("href") or child.attrs.get("src") or "")
        target = (ROOT / page).parent / unquote(link.path) if link.path else ROOT / page
        if not link.scheme and (not target.exists() or (link.fragment and link.fragment not in anchors(target))):
            broken.append(link.geturl())
    assert broken == []
