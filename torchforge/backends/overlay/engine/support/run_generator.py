"""usage: run_generator.py REQUEST

Runs one of the checkout's code generators under the target Python, with the parameters in the JSON file REQUEST.

The output goes into the directory that has REQUEST's name without the suffix, and the `.outputs` file of that name
lists it. An unchanged file keeps its modification time. The `.json` file is the stamp, which is written last and lists
the generator's inputs. The base commit's output is generated once for all checkouts, and copied from there. The script
needs only the standard library.
"""

from __future__ import annotations

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchforge.backends.overlay.engine.codegen.generators import GeneratorRequest

_PREPARATION_TIMEOUT_SECONDS = 45


def _import_fallback_yaml(directory: str) -> None:
    """Import forge's copy of PyYAML from `directory` if the target Python has none. torch does not depend on it."""
    if importlib.util.find_spec("yaml") or not os.path.isdir(directory):
        return
    spec = importlib.util.spec_from_file_location("yaml", f"{directory}/__init__.py")
    if spec and spec.loader:
        module = importlib.util.module_from_spec(spec)
        sys.modules["yaml"] = module
        spec.loader.exec_module(module)


def _copy_checked_headers(source_directory: Path, output_directory: Path, header_directory: str) -> list[Path]:
    """Copy the tracked headers that torchgen expects in its output directory, and return their relative paths."""
    if not header_directory:
        return []
    (output_directory / header_directory).mkdir(parents=True)
    headers = [path.relative_to(source_directory) for path in (source_directory / header_directory).glob("*.h")]
    for header in headers:
        shutil.copy(source_directory / header, output_directory / header)
    return headers


def _list_files(directory: Path) -> list[str]:
    prefix = f"{directory}/"
    return [f"{parent}/{name}".removeprefix(prefix) for parent, _, names in os.walk(directory) for name in names]


def _sync_outputs(output_directory: Path, destination: Path) -> dict[str, str]:
    """Make `destination` equal to `output_directory`, writing only changed files. Return each file's digest."""
    from torchforge.runtime.digest import compute_digest

    digests = {}
    destination.mkdir(exist_ok=True)
    existing_paths = set(_list_files(destination))
    for path in _list_files(output_directory):
        # The lazy tensor generator includes its own headers by absolute path.
        content = Path(f"{output_directory}/{path}").read_bytes().replace(os.fsencode(f"{output_directory}/"), b"")
        digests[path] = compute_digest(content)
        target = Path(f"{destination}/{path}")
        if path not in existing_paths or target.read_bytes() != content:
            os.makedirs(os.path.dirname(target), exist_ok=True)
            target.write_bytes(content)
    for path in existing_paths - digests.keys():
        (destination / path).unlink()
    return digests


def _run_generator(request: GeneratorRequest, stamp_path: Path) -> None:
    from torchforge.backends.overlay.engine.codegen.memoization import Memo, Memoizer
    from torchforge.runtime import disk_cache
    from torchforge.runtime.files import write_if_changed
    from torchforge.runtime.steps.traced import trace_program

    source_directory = Path(request["source_directory"])
    output_directory = Path(request["output_directory"])
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)
    checked_headers = _copy_checked_headers(source_directory, output_directory, request["checked_headers"])
    os.chdir(source_directory)
    # The checkout's torchgen must precede the wheel's.
    sys.path.insert(1, str(source_directory))

    is_base = bool(request["base_commit"])
    memo_path = Path(request["shared_stamp"]).with_suffix(".memo")
    recorded_run = disk_cache.load_entry(memo_path, request["key"]) if request["reuses_base"] else None
    fields: tuple[Any, ...] = recorded_run or ({}, {}, {})
    calls, files, base_digests = fields
    memoizer = Memoizer(Memo(calls, files), str(output_directory), is_recording=is_base)
    if is_base or recorded_run:
        memoizer.install_hooks()
    trace = trace_program(str(source_directory), request["arguments"])
    output_prefix = os.path.join(output_directory.resolve(), "")
    for path in trace.written:
        if not os.path.realpath(source_directory / path).startswith(output_prefix):
            sys.exit(
                f"error: the generator wrote {path} outside its output directory {output_directory}. Update forge."
            )
    for header in checked_headers:
        (output_directory / header).unlink()
    inputs = sorted({*trace.read, *trace.missing, *map(str, checked_headers)})
    digests = {path: base_digests[path] for path in memoizer.reused_files if path in base_digests}
    digests |= _sync_outputs(output_directory, stamp_path.with_suffix(""))
    if is_base:
        disk_cache.save_entry(memo_path, request["key"], (calls, files, digests))
    write_if_changed(stamp_path.with_suffix(".outputs"), json.dumps(digests))
    write_if_changed(stamp_path, json.dumps({"key": request["key"], "edits": request["edits"], "inputs": inputs}))
    shutil.rmtree(output_directory)


def _copy_base_output(request: GeneratorRequest, stamp_path: Path) -> bool:
    """Copy the shared run to `stamp_path`. Return False if it is missing or corrupt."""
    from torchforge.runtime.files import write_if_changed

    shared_stamp = Path(request["shared_stamp"])
    try:
        stamp_text = shared_stamp.read_text(encoding="utf-8")
        listing = shared_stamp.with_suffix(".outputs").read_text(encoding="utf-8")
        is_valid = json.loads(stamp_text)["key"] == request["key"]
        digests = json.loads(listing)
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return False
    if not is_valid or _sync_outputs(shared_stamp.with_suffix(""), stamp_path.with_suffix("")) != digests:
        return False
    write_if_changed(stamp_path.with_suffix(".outputs"), listing)
    write_if_changed(stamp_path, stamp_text)
    return True


def _provide_base_output(request: GeneratorRequest, stamp_path: Path) -> None:
    """Copy the base commit's output to `stamp_path`, after generating it unless another process has done so."""
    from torchforge.backends.overlay.engine.history import extract_commit
    from torchforge.common.errors import ForgeError
    from torchforge.runtime.work_locks import lock_work

    shared_stamp = Path(request["shared_stamp"])
    shared_stamp.parent.mkdir(parents=True, exist_ok=True)
    # The lock is released when this process exits.
    lock_work(str(shared_stamp.with_suffix(".lock")), _PREPARATION_TIMEOUT_SECONDS)
    if _copy_base_output(request, stamp_path):
        return
    shared_stamp.unlink(missing_ok=True)
    source_directory = Path(request["source_directory"])
    try:
        extract_commit(Path(request["checkout"]), request["base_commit"], source_directory)
        _run_generator(request, shared_stamp)
    except ForgeError as error:
        sys.exit(f"error: {error}")
    finally:
        shutil.rmtree(source_directory, ignore_errors=True)
    if not _copy_base_output(request, stamp_path):
        sys.exit(f"error: {shared_stamp.parent} was modified while the generator ran. Build again.")


def main(request_path: Path) -> None:
    request = json.loads(request_path.read_text(encoding="utf-8"))
    # This must precede the change of `sys.path`: the directory that contains forge may contain forge's PyYAML too.
    _import_fallback_yaml(request["yaml_directory"])
    sys.path[0] = str(Path(__file__).parents[5])
    stamp_path = request_path.with_suffix(".json")
    if request["base_commit"]:
        _provide_base_output(request, stamp_path)
    else:
        _run_generator(request, stamp_path)
    sys.stdout.flush()
    # A normal exit would take seconds to destroy the generator's objects.
    os._exit(0)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
