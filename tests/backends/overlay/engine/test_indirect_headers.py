from support import write_file

from torchforge.backends.overlay.engine.indirect_headers import IndirectHeaderScanner


def test_finds_missing_header_behind_third_party_headers(tmp_path):
    write_file(tmp_path / "fbgemm/Pack.h", '#include <vector>\n#include "./Simd.h"\n')
    write_file(tmp_path / "fbgemm/Simd.h", "#include <fbgemm/Pack.h>\n#include <asmjit/core.h>\n")
    write_file(tmp_path / "fbgemm/Plain.h", "#ifdef _WIN32\n#include <asmjit/core.h>\n#endif\n")
    write_file(tmp_path / "onnx/onnx_pb.h", '#include "onnx/onnx-ml.pb.h"\n')
    scanner = IndirectHeaderScanner([str(tmp_path)], {}, lambda name: name != "vector")
    names = ["fbgemm/Pack.h", "fbgemm/Plain.h", "onnx/onnx_pb.h", "absent.h"]
    expected = ["asmjit/core.h", "", "google/protobuf/port_def.inc", ""]
    assert list(map(scanner.find_missing_dependency, names)) == expected
