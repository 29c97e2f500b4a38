"""A family from another package: the code of docs/adding-a-model.md, installed as a distribution."""

import inspect
import re
import sys
import textwrap
import tomllib
from pathlib import Path

import pytest
import tiny
from tiny.variants import assert_matches, load

from visum.architectures.gemma3 import Gemma3Text
from visum.errors import ModelError

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "adding-a-model.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


@pytest.fixture
def install(tmp_path, monkeypatch):
    def put_on_path(source):
        ((group, entries),) = tomllib.loads(blocks("toml")[0])["project"]["entry-points"].items()
        (tmp_path / "visum_deepseek.py").write_text(source, encoding="utf-8")
        metadata = tmp_path / "visum_deepseek-1.0.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: visum-deepseek\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items()))
        monkeypatch.syspath_prepend(tmp_path)

    yield put_on_path
    sys.modules.pop("visum_deepseek", None)


def test_the_pages_family_passes_the_pages_test(install):
    with pytest.raises(ModelError, match="'deepseek_vl' is unsupported"):
        load(tiny.checkpoint("deepseek-vl"))
    *module, test = blocks("python")
    install("\n".join(module))
    names = {}
    exec(test, names)
    names["test_deepseek_vl"]()
    assert_matches(load(*tiny.gguf_pair("deepseek-vl")), tiny.cases("deepseek-vl"))


@pytest.mark.parametrize("source", ["import an_absent_package", "", "DeepseekVl = 1"])
def test_a_broken_package_is_named_and_leaves_other_models_alone(source, install):
    install(source)
    with pytest.raises(ModelError, match="visum_deepseek:DeepseekVl"):
        load(tiny.checkpoint("deepseek-vl"))
    assert load(tiny.checkpoint("smolvlm")).family == "SmolVLM"


def test_the_architecture_page_quotes_the_source():
    page = (DOCS / "architecture.md").read_text(encoding="utf-8")
    quotes = re.findall(r"```py\n(.*?)```", page, re.DOTALL)
    assert len(quotes) == 2
    assert all(textwrap.indent(quote, "    ") in inspect.getsource(Gemma3Text) for quote in quotes)
