"""The GPU that is used when none is named."""

import re
import warnings

import torch

# Jetson boards run only code that was built for them, and CUDA 13.2 lifted that for Xavier and Orin.
_JETSONS, _JETSONS_FROM_13_2 = {53, 62, 72, 87, 101}, {53, 62, 101}


def find_gpu() -> str | None:
    """The first CUDA or ROCm card that this build of PyTorch has kernels for. MPS is used only when it is named."""
    names = []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        card, built = torch.cuda.get_device_properties(index), torch.cuda.get_arch_list()
        if torch.version.hip:  # a name may go on with features, as in "gfx90a:xnack-"
            usable = card.gcnArchName.partition(":")[0] in (arch.partition(":")[0] for arch in built)
        else:
            usable = any(_runs_on(arch, 10 * card.major + card.minor) for arch in built)
        if usable:
            return f"cuda:{index}"
        names.append(card.name)
    if names:
        cause = f"PyTorch {torch.__version__} has no kernels for the {' or the '.join(names)}"
        warnings.warn(f"{cause}, so the CPU is used. Install a build of PyTorch for that card.", stacklevel=2)
    return None


def _runs_on(arch: str, capability: int) -> bool:
    """Machine code ("sm_86") runs on later cards of its major version, and PTX ("compute_86") on any later card.

    The suffix "a" ties either to that one capability, and "f" to its major version.
    """
    parts = re.fullmatch(r"(sm|compute)_(\d+)([af]?)", arch)
    if parts is None:
        return False
    kind, built, suffix = parts[1], int(parts[2]), parts[3]
    if suffix == "a" or built >= capability:
        return built == capability
    if kind == "compute" and not suffix:
        return True
    cuda = tuple(map(int, (torch.version.cuda or "0").split(".")))
    jetsons = _JETSONS_FROM_13_2 if cuda >= (13, 2) else _JETSONS
    return built // 10 == capability // 10 and (kind == "compute" or jetsons.isdisjoint((built, capability)))
