import pytest
from support import write_file

from torchforge.checkout.operators import OperatorIndex
from torchforge.common.errors import ForgeError


def test_operator_maps_to_definition_and_kernels(checkout_root):
    sources = OperatorIndex(checkout_root).find_sources("torch.blend_")
    assert [source.name for source in sources] == ["Blend.cpp", "BlendKernel.cpp", "BothKernel.cpp", "Mix.cu"]


def test_only_registered_functions_implement_an_operator(checkout_root):
    native_directory = checkout_root / "aten/src/ATen/native"
    local_kernel = "\ntemplate <typename T>\n__global__ void\nfade(T* x) {\n}\n"
    write_file(native_directory / "cuda/Blend.cu", f"{local_kernel}\nvoid launch_blend(Tensor a) {{\n}}\n")
    write_file(native_directory / "cuda/Blend.cpp", "\nTORCH_IMPL_FUNC(blend_out)(Tensor a) {\n  launch_blend(a);\n}\n")
    write_file(native_directory / "Library.cpp", 'TORCH_LIBRARY_IMPL(aten, CPU, m) {\n  m.impl("fade", run);\n}\n')
    write_file(native_directory / "Other.cpp", 'TORCH_LIBRARY_IMPL(other, CPU, m) {\n  m.impl("fade", run);\n}\n')
    operators_by_source = OperatorIndex(checkout_root).group_by_source()
    assert operators_by_source[native_directory / "cuda/Blend.cu"] == ["blend"]
    assert operators_by_source[native_directory / "Library.cpp"] == ["fade"]
    assert native_directory / "Other.cpp" not in operators_by_source


def test_unknown_operator_suggests_closest_name(checkout_root):
    with pytest.raises(ForgeError) as error:
        OperatorIndex(checkout_root).find_sources("blnd")
    assert "'blend'" in error.value.findings[0].fix
