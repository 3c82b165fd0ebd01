"""Describes the files that a build writes into the source tree."""

import re
from pathlib import Path

from torchforge.common.files import read_text_if_readable

# Upstream's .gitignore has these patterns, but a source archive or a repackaged tree may lack that file.
_GENERATED_PATTERNS = """
/{package}/bin/
/{package}/include/
/{package}/share/
/{package}/test/
/{package}/lib/*.a
/{package}/lib/*.so
/{package}/lib/*.so.*
/{package}/lib/cmake/
/{package}/lib/pkgconfig/
/{package}/lib64/
/{package}/*.so
/{package}/version.py
/{package}/_C/__init__.pyi
/{package}/_C/_nn.pyi
/{package}/_C/_VariableFunctions.pyi
/{package}/_VF.pyi
/{package}/return_types.pyi
/{package}/nn/functional.pyi
/{package}/utils/data/datapipes/datapipe.pyi
/{package}/utils/benchmark/utils/valgrind_wrapper/*grind.h
/{package}/csrc/api/include/{package}/version.h
/{package}/**/generated/*
/{package}gen/packaged/
/aten/src/ATen/Config.h
/aten/src/ATen/cuda/CUDAConfig.h
/functorch/*.so
/third_party/nccl/
/tools/shared/_utils_internal.py
__pycache__/
.hypothesis/
.pytest_cache/
"""


def get_generated_patterns(package: str) -> list[str]:
    """Return gitignore patterns, relative to the checkout, for the files that a build of `package` generates."""
    return _GENERATED_PATTERNS.format(package=package).split()


def read_built_version(root: Path, package: str) -> str:
    """Return the version that the build wrote into `version.py`, or "" before the first build."""
    source = read_text_if_readable(root / package / "version.py")
    match = re.search(r"""^__version__ = ['"](.+)['"]""", source, re.M)
    if not match:
        return ""
    return match[1]
