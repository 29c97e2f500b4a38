"""Which back end and device a request for one gets."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from visum.backends import gpu_probe, open_backends
from visum.errors import BackendError

CPU_BUILD = "__version__ = '2.9.0+cpu'\ncuda: Optional[str] = None\nhip: Optional[str] = None\n"
CUDA_BUILD = "__version__ = '2.9.0+cu128'\ncuda: Optional[str] = '12.8'\nhip: Optional[str] = None\n"
ROCM_BUILD = "__version__ = '2.9.0+rocm6.4'\ncuda: Optional[str] = None\nhip: Optional[str] = '6.4.43484'\n"
needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs the gpu extra")


def kinds(*request):
    return [backend.name.partition("/")[0] for backend in open_backends(request[0], "fast", 1, request[1]).chain]


@pytest.mark.skipif(sys.platform != "linux", reason="pretends to have Linux's driver files")
@pytest.mark.parametrize(
    ("driver", "build", "visible", "imported"),
    [
        (False, CUDA_BUILD, "0", False),
        (True, CPU_BUILD, "0", False),
        (True, CUDA_BUILD, "", False),
        (True, CUDA_BUILD, "0", True),
        (True, ROCM_BUILD, "0", True),
    ],
    ids=["no driver", "CPU-only build", "hidden GPU", "CUDA", "ROCm"],
)
def test_auto_imports_torch_only_where_it_could_find_a_gpu(tmp_path, driver, build, visible, imported):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("raise OSError('libcudart.so is missing')")
    (tmp_path / "torch/version.py").write_text(build)
    if driver:
        (tmp_path / "driver").touch()
    script = """
import sys
from visum.backends import BackendError, gpu_probe, open_backends
sys.path.insert(0, ".")
gpu_probe._LINUX_DEVICES = ("driver",)
try:
    print(open_backends("auto", "fast", 1, None).chain[0].name)
except BackendError as error:
    print(error)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": visible, "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert said.startswith("PyTorch is installed but cannot be loaded: libcudart.so is missing" if imported else "cpu/")


@needs_torch
@pytest.mark.parametrize(("found", "chain"), [(None, ["cpu", "numpy"]), ("cpu", ["torch", "cpu", "numpy"])])
def test_auto_takes_the_device_that_torch_finds(monkeypatch, found, chain):
    monkeypatch.setattr(gpu_probe, "gpu_likely", lambda: True)
    monkeypatch.setattr("visum.backends.torch.find_gpu", lambda: found)
    assert kinds("auto", None) == chain
    assert kinds("auto", "cpu") == kinds("cpu", None) == ["cpu", "numpy"]


def pretend_cards(monkeypatch, built, *cards, cuda="12.8"):
    """A card is a compute capability, or the name of an AMD architecture. MPS is there too."""
    import torch

    def properties(index):
        if isinstance(card := cards[index], str):
            return SimpleNamespace(name="Card", gcnArchName=card)
        return SimpleNamespace(name="Card", major=card // 10, minor=card % 10)

    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(torch.version, "hip", "6.4" if "gfx" in built else None)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(cards))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)


@needs_torch
@pytest.mark.parametrize(
    ("built", "usable", "unusable"),
    [
        ("sm_75 sm_80 sm_90", [75, 80, 86, 89, 90], [61, 70, 87, 100, 120]),
        ("sm_86", [86, 89], [80]),
        ("sm_80 compute_90", [90, 100, 120], [75]),
        ("sm_100a compute_90a", [90, 100], [103, 120]),
        ("compute_100f", [100, 103], [120]),
        ("sm_87", [87], [89]),
        ("gfx90a gfx1100", ["gfx90a:sramecc+:xnack-", "gfx1100"], ["gfx906", "gfx1101"]),
    ],
)
def test_auto_takes_only_a_card_that_torch_has_kernels_for(monkeypatch, built, usable, unusable):
    from visum.backends.torch import find_gpu

    monkeypatch.setattr(gpu_probe, "gpu_likely", lambda: True)
    for card in usable:
        pretend_cards(monkeypatch, built, *unusable, card)
        assert find_gpu() == f"cuda:{len(unusable)}"
    pretend_cards(monkeypatch, built, *unusable)
    with pytest.warns(UserWarning, match="has no kernels for the Card.* so the CPU is used"):
        assert kinds("auto", None) == ["cpu", "numpy"]


@needs_torch
def test_orin_runs_desktop_code_from_cuda_13_2(monkeypatch):
    from visum.backends.torch import find_gpu

    pretend_cards(monkeypatch, "sm_80", 87, cuda="13.2")
    assert find_gpu() == "cuda:0"


@needs_torch
def test_mps_is_used_only_when_named(monkeypatch):
    pretend_cards(monkeypatch, "")
    monkeypatch.setattr(gpu_probe, "gpu_likely", lambda: True)
    assert kinds("auto", None) == ["cpu", "numpy"]
    assert open_backends("torch", "fast", 1, None).chain[0].name == "torch/cpu"


@needs_torch
def test_a_device_may_be_in_capitals_or_a_torch_device():
    import torch

    for device in ("CPU", torch.device("cpu")):
        assert open_backends("torch", "fast", 1, device).chain[0].name == "torch/cpu"


@pytest.mark.parametrize("backend", ["auto", "cpu", "torch"])
@pytest.mark.parametrize("device", ["", "gpu", "0", 0, "cuda:", "cuda:-1", "cuda:0,1", "meta"])
def test_a_misspelt_device_lists_the_choices(backend, device):
    with pytest.raises(BackendError, match=r"there is no device .*Choose cpu, cuda, cuda:N .* or mps"):
        kinds(backend, device)


@needs_torch
@pytest.mark.parametrize("device", ["cuda:99", "cuda:256", "cuda:" + "9" * 30])
def test_an_absent_device_lists_those_present(device):
    with pytest.raises(BackendError, match=rf"cannot use device '{device}': .* from: cpu"):
        kinds("auto", device)


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_only_torch_runs_on_a_gpu(backend):
    with pytest.raises(BackendError, match="cannot run on device 'cuda'"):
        kinds(backend, "cuda")


@pytest.mark.parametrize("request_", [("torch", None), ("auto", "cuda")])
def test_without_torch_the_extra_is_named(monkeypatch, request_):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(BackendError, match="gpu extra"):
        kinds(*request_)
    assert kinds("auto", None) == ["cpu", "numpy"]


def test_an_unknown_back_end_lists_the_choices():
    with pytest.raises(BackendError, match="auto, cpu, numpy, torch"):
        kinds("cuda", None)
