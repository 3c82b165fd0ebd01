"""Reports that forge omits tools/native_aot, the second stage of `spin develop`.

That stage imports the built torch, relinks libtorch_cuda.so directly in the directory `build`, and copies the result
over the installed library. A preset has another build directory, and its next install would overwrite the copy.
"""

from torchforge.common.errors import Finding
from torchforge.resolve.configuration import Configuration


def check_native_aot(configuration: Configuration) -> list[Finding]:
    """Return a note if the checkout has tools/native_aot."""
    if not (configuration.root / "tools/native_aot").is_dir() or "native-aot-left-out" in configuration.skipped_checks:
        return []
    cause = "forge omits tools/native_aot, the stage that `spin develop` runs after the build."
    if not configuration.dependencies["cuda"]:
        return [Finding("native-aot-left-out", "note", f"{cause} Without CUDA that stage does nothing.")]
    effect = "The kernels that it compiles ahead of time are not in this build, as with NATIVE_AOT=0."
    fix = "To work on those kernels, build with `spin develop` in a separate checkout."
    return [Finding("native-aot-left-out", "note", f"{cause} {effect}", fix=fix)]
