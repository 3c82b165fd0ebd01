import re
import shutil

import pytest
from support import write_script

pytestmark = pytest.mark.slow


def assert_namespace_depends_on_assembler(project, directory, compiler_variable, language, arguments):
    """Configure with two identical compiler wrappers that run different assemblers."""
    namespaces = set()
    for name in ("first", "second"):
        bin_directory = directory / name / "bin"
        for program in ("gcc", "g++"):
            write_script(bin_directory / program, f'exec {shutil.which(program)} -B "$(dirname "$0")/" "$@"')
        write_script(bin_directory / "as", f'# {name}\nexec {shutil.which("as")} "$@"')
        compiler_setting = f"{compiler_variable}={bin_directory}/g++"
        plan = project.run_forge_json("configure", "--dry-run", *arguments, "--cudnn", "off", "-D", compiler_setting)
        launcher = plan["cache_variables"][f"CMAKE_{language}_COMPILER_LAUNCHER"]
        namespaces.update(re.findall(r"CCACHE_NAMESPACE=\w+", launcher))
    assert len(namespaces) == 2


def test_cxx_namespace_distinguishes_toolchains_behind_identical_wrappers(example, tmp_path):
    assert_namespace_depends_on_assembler(example, tmp_path, "CXX", "CXX", ["--preset", "cpu", "--cuda", "off"])


@pytest.mark.nvcc
def test_cuda_namespace_distinguishes_host_toolchains_behind_identical_wrappers(example, tmp_path, real_toolkit):
    toolkit_root, cuda_preset = real_toolkit
    arguments = ["--preset", f"{cuda_preset}-sm90", "--cuda", toolkit_root]
    assert_namespace_depends_on_assembler(example, tmp_path, "CUDAHOSTCXX", "CUDA", arguments)
