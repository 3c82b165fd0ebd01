"""`tinytorchrun`, the counterpart of `torchrun`: it prints the version and location of the package."""

import tinytorch


def main():
    print(f"tinytorch {tinytorch.__version__} from {tinytorch.__path__[0]}")
