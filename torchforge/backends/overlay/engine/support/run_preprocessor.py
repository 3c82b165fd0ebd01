"""usage: run_preprocessor.py REQUEST

Runs the `PreprocessorJob` in the JSON file REQUEST. The script needs only the standard library.
"""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[5])
    from torchforge.backends.overlay.engine.analysis.expansion_store import PreprocessorJob, run_job

    run_job(PreprocessorJob(*json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))))
