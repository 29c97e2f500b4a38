"""The device of the torch back end's tests: a GPU if there is one, and PyTorch's CPU device if not."""

import torch

from visum.backends.torch import find_gpu

DEVICE = find_gpu() or ("mps" if torch.backends.mps.is_available() else "cpu")
