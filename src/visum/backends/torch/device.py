"""A PyTorch device, and the settings under which visum uses it."""

import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from visum.errors import BackendError
from visum.ops.backend import Precision
from visum.ops.tensor import Floats

# Some of PyTorch's settings belong to the process, and a process may capture only one CUDA graph at a time.
_IN_USE = threading.RLock()

# Not cuDNN's attention, which builds a plan for each new shape: pictures and prompts seldom repeat one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# Only CUDA's caching allocator raises OutOfMemoryError. The driver, cuBLAS, MPS and the CPU raise RuntimeError.
_SHORTAGE_SIGNS = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED", "Invalid buffer size", "can't allocate memory")


@dataclass(frozen=True)
class Sizes:
    patches_per_call: int
    rows_per_step: int
    slice_work: float  # multiply-adds between two pauses of long work
    scores: int  # attention scores in one call, unless a fused kernel is certain to take it
    cache_bytes: int  # of keys and values, allocated at load


_SIZES = {
    "cuda": Sizes(32768, 4096, 1e12, 1 << 27, 512 << 20),
    "mps": Sizes(32768, 1024, 1e11, 1 << 26, 128 << 20),
    "cpu": Sizes(2048, 512, 1e10, 1 << 25, 16 << 20),
}


class Device:
    def __init__(self, name: str, precision: Precision, threads: int | None) -> None:
        self.place = _find(name)
        self.is_cuda = self.place.type == "cuda"
        self.sizes = _SIZES[self.place.type]
        self.dtype = torch.bfloat16 if precision == "fast" and _has_bfloat16(self.place) else torch.float32
        # Whether `torch.mm` can give the float32 product of bfloat16 matrices.
        self.widens_products = self.is_cuda and not torch.version.hip
        self.captures = self.is_cuda
        self._threads = threads if self.place.type == "cpu" else None
        # One thread loads and another answers, so the work is ordered by a stream of its own. A graph cannot be
        # captured on the default stream anyway.
        with self._explained(loading=True):
            self._stream = torch.cuda.Stream(self.place) if self.is_cuda else None  # type: ignore[no-untyped-call]

    @contextmanager
    def in_use(self, *, loading: bool = False) -> Iterator[None]:
        """All work on the device happens inside this, and no `yield` does: the caller's settings return at its end."""
        with _IN_USE, self._explained(loading=loading), ExitStack() as settings:
            settings.enter_context(torch.inference_mode())
            settings.enter_context(sdpa_kernel(_ATTENTION_KERNELS))
            if torch.is_autocast_enabled(self.place.type):
                settings.enter_context(torch.autocast(self.place.type, enabled=False))
            products: Any = torch.backends.cuda.matmul if self.is_cuda else torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
            if products.fp32_precision not in ("none", "ieee"):
                settings.callback(_restore_precision, products, products.fp32_precision)
                products.fp32_precision = "ieee"
            if self._threads not in (None, torch.get_num_threads()):
                settings.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(self._threads)
            if self._stream is not None:
                settings.enter_context(torch.cuda.device(self.place))
                settings.enter_context(torch.cuda.stream(self._stream))
            yield

    def upload(self, tensor: Tensor) -> Tensor:
        """CUDA stages pageable memory before it returns, so the source may change at once. MPS makes no such copy."""
        return tensor.to(self.place, non_blocking=self.is_cuda)

    def download(self, tensors: Mapping[str, Tensor]) -> dict[str, Floats]:
        """Copies that the caller owns, for one wait in all."""
        copies = {name: x.float().to("cpu", non_blocking=self.is_cuda, copy=True) for name, x in tensors.items()}
        self.wait()
        return {name: copy.contiguous().numpy() for name, copy in copies.items()}

    def wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()
        elif self.place.type == "mps":
            torch.mps.synchronize()

    @contextmanager
    def _explained(self, *, loading: bool) -> Iterator[None]:
        try:
            yield
        except RuntimeError as fault:
            if is_shortage(fault):
                traceback.clear_frames(fault.__traceback__)  # or the error would keep the failed work's tensors alive
                raise BackendError(self._shortage_message(loading)) from None
            if isinstance(fault, torch.AcceleratorError):
                cause = str(fault).partition("\n")[0]
                remedy = "Check that this PyTorch build supports the GPU and its driver, or use --backend cpu."
                raise BackendError(f"device {self.place} failed: {cause}. {remedy}") from fault
            raise

    def _shortage_message(self, loading: bool) -> str:
        remedies = ["a smaller model"]
        if not loading:
            remedies = ["fewer or smaller pictures (--image-max-tokens)", "less text", "fewer requests at once"]
        if self.dtype == torch.float32 and _has_bfloat16(self.place):
            remedies.append("--precision fast")
        activity = "loading the model" if loading else "answering"
        return f"device {self.place} ran out of memory while {activity}. Use {', '.join(remedies)} or --backend cpu."


def is_shortage(fault: RuntimeError) -> bool:
    return isinstance(fault, torch.OutOfMemoryError) or any(sign in str(fault) for sign in _SHORTAGE_SIGNS)


def _find(name: str) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it also counts those of too old a driver
    present = ["cpu", *(f"cuda:{index}" for index in range(cards))]
    if torch.backends.mps.is_available():
        present.append("mps")
    full_name = "cuda:0" if name == "cuda" else name
    if full_name in present:
        return torch.device(full_name)
    if name.startswith("cuda") and not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        cause = f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it, or choose"
    else:
        cause = "PyTorch finds no such device on this machine. Check the driver, or choose"
    raise BackendError(f"cannot use device {name!r}: {cause} from: {', '.join(present)}.")


def _has_bfloat16(place: torch.device) -> bool:
    if place.type == "cuda":  # NVIDIA's cards before Ampere only emulate it, and have no fused attention for it
        return bool(torch.version.hip) or torch.cuda.get_device_capability(place)[0] >= 8
    return place.type == "cpu" or torch.backends.mps.is_macos_or_newer(14, 0)


def _restore_precision(products: Any, precision: str) -> None:
    """A setting of "none" reads as the wider one that it inherits, and must go on inheriting."""
    products.fp32_precision = "none"
    if products.fp32_precision != precision:
        products.fp32_precision = precision
