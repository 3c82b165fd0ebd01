from support import ExampleProject, write_file

CPU_PRESET = ("--preset", "cpu")
CORE_HEADER = "c10/core/TensorImpl.h"


def test_compiles_headers_with_cxx_standard_of_checkout(doctor):
    write_file(doctor.root / "c10/util/Includes.h", "#include <cstddef>\n#if 0\n#include <nosuch>\n#endif\n")
    write_file(doctor.root / CORE_HEADER, 'static_assert(__cplusplus > 201703L, "requires 20");\n')
    assert "requires 20" in doctor.expect_single_finding("compiler-rejects-pytorch", "error", *CPU_PRESET)["evidence"]
    with (doctor.root / "CMakeLists.txt").open("a") as file:
        file.write('set(CMAKE_CXX_STANDARD\n    20 CACHE STRING "")\n')
    assert doctor.has_no_findings(*CPU_PRESET)


def test_ignores_errors_in_edited_header_but_not_in_standard_headers(doctor):
    header = write_file(doctor.root / CORE_HEADER)
    checkout = ExampleProject(doctor.root, None)
    checkout.run_git("init", "-q")
    checkout.commit_all()
    write_file(header, "an edit in progress")
    assert doctor.has_no_findings(*CPU_PRESET)
    write_file(doctor.root / "c10/util/Later.h", "#include <from_a_later_standard>\n")
    assert "from_a_later_standard" in doctor.get_findings(*CPU_PRESET)[0]["evidence"]


def test_reports_toolkit_that_cannot_compile_cub(doctor):
    write_file(doctor.root / "aten/src/ATen/cuda/cub.cuh")
    write_file(doctor.root / "c10/util/Half.h")
    doctor.wrap_nvcc('if grep -qs reduce.cuh headers.cu; then echo "rejected"; exit 1; fi')
    assert "C++17" in doctor.expect_single_finding("nvcc-rejects-pytorch", "error")["cause"]
