"""One-dimensional tensors with reverse-mode differentiation."""

from tinytorch._C import cuda_info
from tinytorch.autograd import Tensor
from tinytorch.version import __version__

__all__ = ["Tensor", "__version__", "cuda_info"]
