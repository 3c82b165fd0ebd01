"""usage: generate_version.py --cuda-version=X. Write tinytorch/version.py."""

import os
import subprocess
import sys
from pathlib import Path

root = Path(__file__).resolve().parents[1]
version = (root / "version.txt").read_text().strip()
if (root / ".git").exists():
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=root, capture_output=True, text=True).stdout
    version += f"+git{commit[:7]}"
version = os.environ.get("PYTORCH_BUILD_VERSION", version)
cuda = ".".join(sys.argv[1].partition("=")[2].split(".")[:2]) or None
(root / "tinytorch/version.py").write_text(f"__version__ = {version!r}\ncuda = {cuda!r}\n")
