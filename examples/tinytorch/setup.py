"""Build without forge: `python setup.py develop`. forge parses the three declarations and does not run this file."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup

python_min_version = (3, 8, 0)
install_requires = []
entry_points = {"console_scripts": ["tinytorchrun = tinytorch.run:main"]}

root = Path(__file__).resolve().parent
options = [f"-DPython_EXECUTABLE={sys.executable}", f"-DCMAKE_INSTALL_PREFIX={root / 'tinytorch'}"]
subprocess.run(["cmake", "-GNinja", "-S", root, "-B", root / "build", *options], check=True)
subprocess.run(["cmake", "--build", root / "build", "--target", "install"], check=True)
setup(
    name="tinytorch",
    version=(root / "version.txt").read_text().strip(),
    python_requires=">=" + ".".join(map(str, python_min_version)),
    install_requires=install_requires,
    entry_points=entry_points,
    packages=["tinytorch"],
    ext_modules=[
        Extension(
            "tinytorch._C",
            ["tinytorch/csrc/stub.c"],
            libraries=["tinytorch_python"],
            library_dirs=["tinytorch/lib"],
            extra_link_args=["-Wl,-rpath,$ORIGIN/lib"],
        )
    ],
)
