from torchforge.backends.overlay.engine import torch_layout


def test_header_wrapper_pattern_extracts_original_header():
    wrapped = b'#if !defined(TORCH_STABLE_ONLY) && X\n#pragma once\nint a;\n\n#else\n#error "no"\n#endif  // X\n'
    assert torch_layout.HEADER_WRAPPING.match(wrapped)[1] == b"#pragma once\nint a;\n"
