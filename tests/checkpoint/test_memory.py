"""A model that cannot fit is refused with its size and a smaller file; one that can is not."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import tiny
from checkpoint.model_files import with_vocabulary

import visum
from visum.api import memory
from visum.api.sources import open_model
from visum.backends import open_backends
from visum.backends.cpu import packing
from visum.backends.footprint import held_bytes
from visum.backends.memory_limits import Limit, memory_limits
from visum.cli import main
from visum.errors import ModelError, RequestError
from visum.families.registry import open_family

NAME = "smolvlm"


@pytest.fixture
def allow(monkeypatch):
    return lambda size: monkeypatch.setattr(memory, "memory_limits", lambda: [Limit("the limit", size, 0)])


def need(model, precision="exact", backend="cpu"):
    backends = open_backends(backend, precision, 1, "cpu")
    return sum(held_bytes(backends, stage) for stage in open_family(open_model(model)).record().stages.values())


def load(model, backend="cpu"):
    return visum.load(model, precision="exact", backend=backend, device="cpu", threads=1)


def refusal(model, **options):
    with pytest.raises(ModelError, match="does not fit in memory") as caught:
        load(model, **options)
    return str(caught.value)


def both_types(folder):
    for outtype, parts in (("f32", 2), ("q8_0", 1)):
        for path in tiny.gguf_pair(NAME, outtype)[:parts]:
            shutil.copy(path, folder)
    return folder / f"{NAME}-f32.gguf", folder / f"{NAME}-q8_0.gguf"


@pytest.mark.parametrize("precision", ["exact", "fast"])
@pytest.mark.parametrize("outtype", ["f32", "q8_0"])
def test_the_count_is_what_the_native_back_end_sets_aside(monkeypatch, precision, outtype):
    model, sizes, aligned = tiny.gguf_pair(NAME, outtype)[0], [], packing.aligned
    monkeypatch.setattr(packing, "aligned", lambda size: sizes.append(size) or aligned(size))
    visum.load(model, precision=precision, backend="cpu", threads=1).ask("?", tiny.picture(9, 9), max_tokens=1)
    assert need(model, precision) == sum(sizes)


def test_the_last_byte_decides_and_the_message_has_the_size(allow):
    model = tiny.checkpoint(NAME)
    allow(size := need(model))
    load(model)
    allow(size - 1)
    assert f"need {size / 1e6:.2f} MB" in refusal(model)


def test_a_file_beside_it_is_named_if_it_is_the_same_model_and_fits(allow, tmp_path):
    large, small = both_types(tmp_path)
    shutil.copy(tiny.gguf_pair("lfm2-vl", "q8_0")[0], tmp_path)
    allow(size := need(small))
    assert f"Try {small}, which needs {size / 1e6:.2f} MB" in refusal(large)
    load(small)
    allow(size - 1)
    assert "Try" not in refusal(large)


def test_the_commands_in_the_message_make_a_model_that_fits(allow, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    allow(need(tiny.checkpoint(NAME)) - 1)
    commands = re.findall("`visum (.*?)`", refusal(tiny.checkpoint(NAME)))
    assert [main(shlex.split(command)) for command in commands] == [0, 0]
    load(tmp_path)


def test_it_is_refused_before_the_download_and_a_file_of_the_repository_is_named(allow, hub):
    allow(need(both_types(hub.folder)[1]))
    assert "Try -hf user/Tiny:q8_0 " in refusal("hf:user/Tiny:f32")
    assert hub.fetched == []
    assert main(["pull", "hf:user/Tiny:f32"]) == 0
    assert "Try -hf user/Tiny:q8_0 " in refusal("hf:user/Tiny:f32")  # from the cache
    load("hf:user/Tiny:q8_0")
    hub.online = False
    assert "As Q8_0" in refusal("hf:user/Tiny:f32")


def test_a_checkpoint_is_refused_before_the_download_but_can_be_converted(allow, hub):
    shutil.copytree(tiny.checkpoint(NAME), hub.folder, dirs_exist_ok=True)
    allow(1000)
    assert "Use a smaller model" in refusal("user/Tiny")
    assert "model.safetensors" not in hub.fetched
    assert main(["convert", "user/Tiny"]) == 0


def test_pytorch_expands_quantised_weights(allow):
    pytest.importorskip("torch")
    model = tiny.gguf_pair(NAME, "q8_0")[0]
    from visum.backends.torch.weights import DeviceWeights

    device, held = open_backends("torch", "exact", 1, "cpu").chain[0].device, {}
    for program in open_family(open_model(model)).record().stages.values():
        weights = DeviceWeights(device, program)
        tensors = [product.matrix for product in weights.products.values()] + list(weights.tables.values())
        held |= {tensor.data_ptr(): tensor for tensor in tensors}
    assert need(model, backend="torch") == pytest.approx(sum(t.nbytes for t in held.values()), rel=0.05)
    allow(need(model))
    assert "Try --backend cpu" in refusal(model, backend="torch")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a/b", {"a/memory.max": "4096", "a/b/memory.max": "max"}),
        ("3:cpu:/c\n4:memory:/a", {"memory/memory.limit_in_bytes": "4096", "memory/a/memory.limit_in_bytes": "9" * 18}),
    ],
)
def test_a_control_group_or_one_above_it_limits(tmp_path, groups, files):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert min(limit.total for limit in memory_limits(tmp_path)) == 4096


def test_the_variable_replaces_the_limits_of_memory(monkeypatch):
    monkeypatch.setenv("VISUM_MEMORY_MB", "9000000")
    assert [limit.room for limit in memory_limits() if not limit.counts_maps] == [9000000 << 20]
    monkeypatch.setenv("VISUM_MEMORY_MB", "8G")
    with pytest.raises(RequestError, match="VISUM_MEMORY_MB"):
        memory_limits()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
@pytest.mark.parametrize("gibibytes", [6, 3])  # the file can be mapped but not packed, or not even mapped
def test_a_limit_on_address_space_counts_the_mapped_file_too(tmp_path, gibibytes):
    text, mmproj = tiny.gguf_pair(NAME)
    large = with_vocabulary(text, tmp_path / "large.gguf", table_bytes=2 << 30)
    script = f"import resource as r; r.setrlimit(r.RLIMIT_AS, ({gibibytes} << 30,) * 2); import visum.__main__"
    command = [sys.executable, "-c", script, "run", "-m", large, "--mmproj", mmproj, "-p", "Hi", "-t", "1"]
    done = subprocess.run([*command, "--backend", "cpu", "--precision", "exact"], capture_output=True, text=True)
    assert re.search(r"mapped files, need 6\.4\d GB, and the address-space limit", done.stderr), done.stderr
    assert "llama-quantize" in done.stderr
