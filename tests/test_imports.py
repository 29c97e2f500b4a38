"""Imports point down only, and a plain run imports nothing slow."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import visum

SOURCE = Path(visum.__file__).parent
# From the bottom up. A package may import from the levels below its own, and not from its neighbours.
LEVELS = [
    {"errors"},
    {"ops"},
    {"backends"},
    {"media", "checkpoint", "text"},
    {"layers", "grounding", "quantising", "adapters"},
    {"architectures", "preprocessing"},
    {"families"},
    {"engine"},
    {"documents"},
    {"api"},
    {"__init__"},
    {"server", "batch", "verify", "bench"},
    {"cli"},
    {"__main__"},
]
LEVEL_OF = {name: level for level, names in enumerate(LEVELS) for name in names}


def imported_packages(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            modules = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, package, *_ in (f"{module}.".split(".") for module in modules):
            if top == "visum":
                yield package if package in LEVEL_OF else "__init__"


def upward_imports(package, source):
    return {name for name in imported_packages(source) if name != package and LEVEL_OF[name] >= LEVEL_OF[package]}


def test_imports_point_down():
    found = {
        str(path.relative_to(SOURCE)): upward_imports(
            path.relative_to(SOURCE).parts[0].removesuffix(".py"), path.read_text(encoding="utf-8")
        )
        for path in SOURCE.rglob("*.py")
    }
    assert "engine/scheduler.py" in {Path(name).as_posix() for name in found}
    assert {name: packages for name, packages in found.items() if packages} == {}


@pytest.mark.parametrize(
    ("line", "packages"),
    [
        ("from visum.engine.options import Options", {"engine"}),
        ("def late():\n    from visum import text", {"text"}),
        ("import visum", {"__init__"}),
        ("from visum.ops.tensor import Tensor", set()),
    ],
)
def test_the_check_sees_upward_and_sideways_imports(line, packages):
    assert upward_imports("media", line) == packages


def test_a_plain_run_imports_no_heavy_library():
    script = (
        "import sys; from visum.cli import main; "
        "assert main(['run', '-m', sys.argv[1], '--image', sys.argv[2], '-p', 'Hi', "
        "'-n', '1', '--backend', 'cpu']) == 0; "
        "print('\\nmodules', *sys.modules)"
    )
    picture = Path(__file__).parent.parent / "examples/receipt.png"
    done = subprocess.run(
        [sys.executable, "-c", script, tiny.gguf_pair("lfm2-vl")[0], picture], capture_output=True, check=True
    )
    modules = set(done.stdout.rpartition(b"\nmodules")[2].decode().split())
    heavy = {"docling_core", "fastapi", "gguf", "huggingface_hub", "llguidance", "pillow_heif", "pypdfium2"}
    heavy |= {"ray", "rich", "torch"}
    assert "numpy" in modules
    assert modules & heavy == set()
    assert [name for name in modules if "draft" in name or "row_cost" in name] == []
