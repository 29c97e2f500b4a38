"""Changed copies of the tiny models, and how far a model's answers are from the reference's."""

import json
import shutil
import warnings
from contextlib import contextmanager

import numpy as np
from safetensors.numpy import load_file, save_file

import tiny
import visum
from visum.checkpoint.gguf_file import GgufFile
from visum.checkpoint.gguf_writer import write_gguf
from visum.checkpoint.sources import open_model
from visum.families.registry import open_family

EXACT = 1e-4  # in log-probability; float32 sums in another order differ by about 1e-5


def load(*files, **settings):
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the licence notice
        return visum.load(*files, **{"backend": "cpu", "precision": "exact", "threads": 1} | settings)


def family(*files):
    return open_family(open_model(*files))


def ask(model, case):
    return model.ask(case.prompt, max_tokens=len(case.output_ids), decode="slow")


def shift(answer, case):
    """The largest change of a log-probability, or infinity if a token differs."""
    if answer.output_ids != case.output_ids:
        return np.inf
    return np.abs(np.subtract(answer.logprobs, case.logprobs)).max()


def assert_matches(model, cases, tolerance=EXACT):
    for case in cases:
        answer = ask(model, case)
        assert (answer.prompt_ids, answer.image_tokens) == (case.prompt_ids, case.image_tokens), case.name
        assert answer.output_ids == case.output_ids, case.name
        assert shift(answer, case) < tolerance, case.name


def copy(name, parent):
    return shutil.copytree(tiny.checkpoint(name), parent / name)


@contextmanager
def edit_json(path):
    content = json.loads(path.read_text(encoding="utf-8"))
    yield content
    path.write_text(json.dumps(content), encoding="utf-8")


@contextmanager
def edit_tensors(folder):
    """The shards become one file."""
    tensors = {}
    for file in list(folder.glob("*.safetensors")):
        tensors |= load_file(file)
        file.unlink()
    yield tensors
    save_file(tensors, folder / "model.safetensors")


class Editable:
    def __init__(self, path):
        file = GgufFile(path)
        self.architecture, self.tensors = file.architecture, dict(file.tensors)
        self.keys = {key: value for key, value in file.metadata.values.items() if key != "general.architecture"}

    def drop(self, *prefixes):
        for entries in (self.keys, self.tensors):
            for name in [name for name in entries if name.startswith(prefixes)]:
                del entries[name]

    def save(self, path):
        keys = {k: v if isinstance(v, str | int | float) else np.asarray(v).tolist() for k, v in self.keys.items()}
        write_gguf(path, self.architecture, keys, {name: (t, t.type) for name, t in self.tensors.items()})
        return path


class Pair:
    """A GGUF pair to change, without the keys that only visum writes."""

    def __init__(self, name, folder):
        self.folder = folder
        self.text, self.mmproj = map(Editable, tiny.gguf_pair(name))
        self.text.drop("visum.")
        self.mmproj.drop("visum.")

    def save(self):
        return self.text.save(self.folder / "model"), self.mmproj.save(self.folder / "projector")
