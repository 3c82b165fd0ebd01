"""Makes the build's Python import the build under `python -S`, which runs no `.pth` file and no `sitecustomize`.

`encodings` is the only module that every Python imports from its search path at startup. The build's Python therefore
starts from a proxy installation: links to the real one, and a copy of this module as `encodings.py` at the start of the
search path. Most of the standard library cannot be imported yet at that time.
"""

import sys

_PATH_ATTRIBUTES = ("prefix", "exec_prefix", "base_prefix", "base_exec_prefix", "_base_executable", "_stdlib_dir")


class _FirstImportFinder:
    """Installs the hooks of `forge_startup` before the first import of one of `packages`."""

    def __init__(self, site_directory: str, packages: "list[str]") -> None:
        self._site_directory = site_directory
        self._packages = packages

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in self._packages:
            return None
        self._packages = []
        sys.path.insert(0, self._site_directory)
        try:
            import forge_startup  # type: ignore[import-not-found]
        finally:
            del sys.path[0]
        forge_startup.install_hooks(self._site_directory)

        import importlib.util

        return importlib.util.find_spec(name)


def leave_proxy_installation(proxy_prefix: str, base_prefix: str, site_directory: str, packages: "list[str]") -> None:
    """Replace `proxy_prefix` with `base_prefix` in the paths of `sys`, and prepare the hooks if `site` will not run."""

    def translate_path(path: str) -> str:
        if f"{path}/".startswith(f"{proxy_prefix}/"):
            return base_prefix + path[len(proxy_prefix) :]
        return path

    sys.path[:] = map(translate_path, sys.path)
    vars(sys).update({name: translate_path(vars(sys)[name]) for name in _PATH_ATTRIBUTES if vars(sys).get(name)})
    if __name__ != "encodings":
        return
    if sys.flags.no_site:
        sys.meta_path.insert(0, _FirstImportFinder(site_directory, packages))  # type: ignore[arg-type]
    # The import statement returns whatever module is in `sys.modules` when this one has finished.
    del sys.modules[__name__]
    __import__(__name__)
