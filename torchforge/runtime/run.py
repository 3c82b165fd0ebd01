"""usage: run.py MODULE ARGUMENT...

Call `main` of a module of this package, such as `launcher.compile`, wherever the package was copied to.
"""

import os
import sys

_INTERRUPTED_EXIT_CODE = 130

if __name__ == "__main__":
    import_root = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    sys.path[0] = import_root
    module_name = sys.argv[1]
    try:
        module = __import__(f"torchforge.runtime.{module_name}", fromlist=["main"])
        sys.exit(module.main(sys.argv[2:]))
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED_EXIT_CODE)
    except EOFError:
        # Python raises this for a truncated bytecode file instead of recompiling the module.
        import glob

        bytecode_files = glob.glob(f"{glob.escape(import_root)}/torchforge/**/*.pyc", recursive=True)
        if not bytecode_files:
            raise
        for path in bytecode_files:
            os.unlink(path)
        os.execv(sys.executable, [sys.executable, "-E", "-S", *sys.argv])
    except OSError as error:
        sys.exit(f"forge's {module_name}: error: {error}")
