"""usage: wrap_headers.py DIRECTORY. Hide the installed headers from code that defines TINYTORCH_STABLE_ONLY."""

import sys
from pathlib import Path

GUARD = "#ifndef TINYTORCH_STABLE_ONLY\n"

for header in Path(sys.argv[1]).rglob("*.h"):
    if not (text := header.read_text()).startswith(GUARD):
        header.write_text(f"{GUARD}{text}#endif\n")
