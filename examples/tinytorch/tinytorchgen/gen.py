"""usage: gen.py NATIVE_FUNCTIONS_YAML HEADER. Declare a dispatch stub for each operator."""

import re
import sys
from pathlib import Path

declarations, header = map(Path, sys.argv[1:])
names = re.findall(r"^- func: (\w+)", declarations.read_text(), re.M)
header.parent.mkdir(exist_ok=True)
header.write_text(
    "#pragma once\n\n#include <ATen/DispatchStub.h>\n\n"
    f"#define FORALL_OPERATORS(_) {' '.join(f'_({name})' for name in names)}\n\n"
    "namespace at {\n" + "".join(f"extern DispatchStub {name}_stub;\n" for name in names) + "}\n"
)
