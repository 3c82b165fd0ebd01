"""usage: run_incremental.py compile CONTEXT_KEY LAUNCHER_LENGTH [LAUNCHER...] COMPILER ARGUMENT...
       run_incremental.py prepare OBJECT...

Runs `incremental.compiler` from the copy of the engine that the script is in. `prepare` continues in the background.
"""

import gc
import os
import sys

_INTERRUPTED_EXIT_CODE = 130

if __name__ == "__main__":
    action, *arguments = sys.argv[1:]
    if action == "prepare" and os.fork() != 0:
        sys.exit(0)
    # The process creates a tuple for each section and symbol of an object, and no reference cycles.
    gc.disable()
    sys.path[0] = os.path.normpath(os.path.join(__file__, *[os.pardir] * 6))
    from torchforge.backends.overlay.engine.incremental.compiler import compile_source, prepare_next_compile

    if action == "prepare":
        for object_path in arguments:
            prepare_next_compile(object_path)
        sys.exit(0)
    context_key, launcher_length, *command = arguments
    try:
        sys.exit(compile_source(context_key, command[: int(launcher_length)], command[int(launcher_length) :]))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)
