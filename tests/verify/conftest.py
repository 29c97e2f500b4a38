import json
import shutil
from importlib.util import find_spec

import pytest
import tiny
from PIL import Image

from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.gguf_writer import write_gguf
from visum.cli import main
from visum.ops.tensor import Tensor


@pytest.fixture(autouse=True)
def verify_extra():
    if not all(map(find_spec, ("torch", "torchvision", "transformers"))):
        pytest.skip("needs the verify extra")


@pytest.fixture
def image(tmp_path):
    def save(width=210, height=90):
        path = tmp_path / f"{width}x{height}.png"
        Image.fromarray(tiny.picture(width, height)).save(path)
        return path

    return save


@pytest.fixture
def command(capsys):
    """`visum verify`'s exit status, standard output and standard error."""

    def run(*words):
        # One thread: on a busy machine PyTorch's threads spend a tiny model's time waiting for each other.
        return main(["verify", "-t", "1", *map(str, words)]), *capsys.readouterr()

    return run


@pytest.fixture
def verify(command, image):
    """The JSON report for a tiny model's checkpoint, or for a GGUF pair against it."""

    def run(name, *words, size=(210, 90), pair=None, folder=None):
        folder = folder or tiny.checkpoint(name)
        model = ["-m", folder] if pair is None else ["-m", pair[0], "--mmproj", pair[1], "--against", folder]
        status, out, err = command(*model, "--image", image(*size), "--json", *words)
        assert out, err
        report = json.loads(out, parse_constant=pytest.fail)
        assert status == (0 if report["matches"] else 1)
        return report

    return run


@pytest.fixture
def edited_pair(tmp_path):
    """A tiny GGUF pair with other metadata, and with functions applied to tensors, in the files that hold them."""

    def edit(name, metadata=(), tensors=(), outtype="f32"):
        pair = []
        for path in tiny.gguf_pair(name, outtype):
            file = GgufFile(path)
            values = {key: dict(metadata).get(key, file.metadata.values[key]) for key in file.metadata.values}
            stored = {key: (tensor, tensor.type) for key, tensor in file.tensors.items()}
            for key in dict(tensors).keys() & stored.keys():
                stored[key] = Tensor.from_floats(tensors[key](file.tensors[key].to_float().copy())), stored[key][1]
            pair.append(tmp_path / path.name)
            write_gguf(pair[-1], values.pop("general.architecture"), values, stored)
        return pair

    return edit


@pytest.fixture
def edited_checkpoint(tmp_path):
    def edit(name, filename="config.json", **settings):
        folder = tmp_path / name
        if not folder.exists():
            shutil.copytree(tiny.checkpoint(name), folder)
        path = folder / filename
        path.write_text(json.dumps(json.loads(path.read_text(encoding="utf-8")) | settings), encoding="utf-8")
        return folder

    return edit
