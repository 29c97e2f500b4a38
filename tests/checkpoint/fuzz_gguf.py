"""Fuzz the GGUF reader: any input must open and dequantise, or raise ModelError.

pip install atheris; cd tests; python -m checkpoint.fuzz_gguf -max_total_time=60
"""

import math
import sys
import tempfile
from pathlib import Path

import atheris
import numpy as np
from checkpoint.model_files import seed_files

with atheris.instrument_imports(include=["visum"]):
    from visum.checkpoint.gguf_file import GgufFile
    from visum.errors import ModelError


def check(path, data):
    path.write_bytes(data)
    try:
        file = GgufFile(path)
    except ModelError:
        return
    with np.errstate(all="ignore"):
        for tensor in file.tensors.values():
            assert tensor.to_float().size == math.prod(tensor.shape)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for index, seed in enumerate(seed_files()):
            (corpus / str(index)).write_bytes(seed)
        target = Path(folder, "model-00001-of-00002.gguf")
        atheris.Setup([*sys.argv, str(corpus), "-timeout=2"], lambda data: check(target, data))
        atheris.Fuzz()
