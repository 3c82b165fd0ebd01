"""The keys of the run-time caches follow what a source build installs."""

import pytest
from shared_build import ADD_KERNEL, create_session_build_fixture
from support import run_command

pytestmark = pytest.mark.slow
project = create_session_build_fixture(is_up_to_date=False)

PRINT_CACHES = (
    "import os, tinytorch; print(os.environ['TORCH_EXTENSIONS_DIR'], os.environ['TORCH_COMPILE_CACHE_KEY_TAG'])"
)


def test_kernel_edit_changes_the_tag_and_header_edit_the_directory(project):
    def read_cache_variables():
        return project.run_forge("run", "python", "-I", "-c", PRINT_CACHES).stdout.split()

    directory, tag = read_cache_variables()
    project.replace_text(ADD_KERNEL, "+ right", "- right")
    kernel_directory, kernel_tag = read_cache_variables()
    assert kernel_directory == directory
    assert kernel_tag != tag
    project.replace_text("aten/src/ATen/Apply.h", "#pragma once", "#pragma once\n#define ADDED 1")
    project.build_with_cmake()
    assert run_command(project.python, "-c", PRINT_CACHES, cwd="/").stdout.split()[0] != directory
