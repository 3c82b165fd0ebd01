"""Runs torchgen for the changed operators alone, by reusing the results of its run on the base commit.

The generator's own code still parses and validates all operators, and assembles every file whose content changes. Two
kinds of work are skipped:

- A call that computes the code of one operator: a function that has one of torchgen's `with_native_function`
  decorators, or the callback of a sharded file. It is identified by its arguments, its closure, and the kernels that
  it looked up in a `BackendIndex`.
- Filling in a template and writing the file, if the substitutions are those of the base commit.

This is valid only if the generator's code and templates are those of the base commit. A call whose inputs cannot be
serialized, that modifies them, or whose result is not built-in data, is never skipped.
"""

from __future__ import annotations

import functools
import hashlib
import importlib
import io
import marshal
import os
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple, Optional

from torchforge.runtime.files import read_bytes_or_empty

_DECORATOR_MODULES = ("torchgen.context", "tools.autograd.context")
_DECORATOR_INFIX = "native_function"
# The instances of these classes are immutable and are passed many times, so their digests are cached.
_RECORD_CLASSES = {
    "torchgen.model": ("NativeFunction", "NativeFunctionsGroup", "NativeFunctionsViewGroup"),
    "torchgen.api.autograd": ("DifferentiabilityInfo", "NativeFunctionWithDifferentiabilityInfo"),
}
_UNUSED_SHARD_SUFFIX = "Everything.cpp"
"""torchgen writes the concatenation of each source's shards for people to read."""
_SERIALIZATION_ERRORS = (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError)

_KernelLookup = tuple[bytes, str, Optional[str]]
"""The digest of a `BackendIndex`, an operator's name, and its kernel's metadata or None."""


class Memo(NamedTuple):
    calls: dict[bytes, tuple[bytes, tuple[_KernelLookup, ...]]]
    """By the digest of a call: its result as `marshal` data, and its lookups."""
    files: dict[str, bytes]
    """By the path below the output directory: the digest of the file's template and substitutions."""


class Memoizer:
    """Records a run in `memo`, or reuses `memo` if `is_recording` is false."""

    def __init__(self, memo: Memo, output_directory: str, *, is_recording: bool) -> None:
        self.reused_files: list[str] = []
        """The paths below the output directory that were not written, because they are as in the recorded run."""
        self._memo = memo
        self._output_prefix = os.path.join(output_directory, "")
        self._is_recording = is_recording
        self._is_in_call = False
        self._lookups: set[_KernelLookup] | None = None
        """Those of the current call, or None if it must not be recorded."""
        self._kernel_tables: dict[bytes, dict[str, str]] = {}
        self._digests: dict[int, tuple[bytes, object]] = {}
        """By `id`. An entry references its object, so that the `id` is not reused."""
        self._reducers: dict[type, Callable[[Any], Any]] = {defaultdict: lambda items: (dict, (dict(items),))}

    def install_hooks(self) -> None:
        """Patch the checkout's torchgen, which must be on `sys.path`. Do nothing if it has another structure."""
        try:
            file_manager = importlib.import_module("torchgen.utils").FileManager
            model = importlib.import_module("torchgen.model")
            self._reducers[model.Location] = lambda _: (tuple, ())
            self._reducers[model.BackendIndex] = lambda index: (bytes, (self._get_index_digest(index),))
            self._reducers[file_manager] = lambda manager: (str, (self._get_template_directory(manager),))
            write_with_template = file_manager.write_with_template
        except (ImportError, AttributeError):
            return
        # The other modules apply the decorators when they are imported.
        for module in _import_existing_modules(_DECORATOR_MODULES):
            for name, value in list(vars(module).items()):
                is_own_function = isinstance(value, FunctionType) and value.__module__ == module.__name__
                if is_own_function and _DECORATOR_INFIX in name and "with_" in name:
                    setattr(module, name, self._wrap_decorator(value))
        for module in _import_existing_modules(tuple(_RECORD_CLASSES)):
            for name in _RECORD_CLASSES[module.__name__]:
                if hasattr(module, name):
                    self._reducers[getattr(module, name)] = lambda record: (bytes, (self._get_record_digest(record),))
        file_manager.write_with_template = self._wrap_file_writer(write_with_template)
        for name in ("write_sharded_with_template", "write_sharded"):
            if hasattr(file_manager, name):
                setattr(file_manager, name, self._wrap_shard_writer(getattr(file_manager, name)))
                break

    def _wrap_decorator(self, decorator: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def decorate(function: Any) -> Any:
            decorated_function = decorator(function)
            # The variables of a closure can change between two calls.
            if self._is_in_call or not isinstance(function, FunctionType) or function.__closure__:
                return decorated_function
            function_digest = self._try_compute_digest(function)
            if function_digest is None:
                return decorated_function

            @functools.wraps(function)
            def call(*arguments: Any, **keywords: Any) -> Any:
                if self._is_in_call or keywords:
                    return decorated_function(*arguments, **keywords)
                return self._call_memoized(decorated_function, function_digest, arguments)

            return call

        return decorate

    def _wrap_shard_writer(self, write_sharded: Callable[..., None]) -> Callable[..., None]:
        def write(*arguments: Any, **keywords: Any) -> None:
            callback = keywords.get("env_callable")
            callback_digest = None if callback is None else self._try_compute_digest(callback)
            if callback is None or callback_digest is None:
                write_sharded(*arguments, **keywords)
                return
            keywords["env_callable"] = lambda item: self._call_memoized(callback, callback_digest, (item,))
            write_sharded(*arguments, **keywords)
            if self._is_recording and self._try_compute_digest(callback) != callback_digest:
                # The callback modifies its closure, so no call of it can be skipped.
                for key in [key for key in self._memo.calls if key.startswith(callback_digest)]:
                    del self._memo.calls[key]

        return write

    def _wrap_file_writer(self, write_with_template: Callable[..., None]) -> Callable[..., None]:
        def write(manager: Any, filename: Any, template_fn: Any, env_callable: Callable[[], Any]) -> None:
            path = f"{manager.install_dir}/{filename}"
            # autograd's generator writes some templates itself. It reads them back, so they have to exist.
            if (
                manager.dry_run
                or not path.startswith(self._output_prefix)
                or "/templates/" in path[len(self._output_prefix) - 1 :]
            ):
                write_with_template(manager, filename, template_fn, env_callable)
                return
            path = os.path.normpath(path.removeprefix(self._output_prefix))
            if not path.endswith(_UNUSED_SHARD_SUFFIX):
                substitutions = env_callable()
                digest = self._try_compute_digest((*self._identify_template(manager, template_fn), substitutions))
                if self._is_recording or digest is None or self._memo.files.get(path) != digest:
                    if self._is_recording and digest is not None:
                        self._memo.files[path] = digest
                    write_with_template(manager, filename, template_fn, lambda: substitutions)
                    return
                self.reused_files.append(path)
            # A dry run still checks the name and lists the file.
            manager.dry_run = True
            try:
                write_with_template(manager, filename, template_fn, env_callable)
            finally:
                manager.dry_run = False

        return write

    def _identify_template(self, manager: Any, template_fn: Any) -> tuple[object, ...]:
        path = f"{manager.template_dir}/{template_fn}"
        if path.startswith(self._output_prefix):
            return (str(template_fn), read_bytes_or_empty(path))
        return (manager, str(template_fn))

    def _call_memoized(self, function: Callable[..., Any], function_digest: bytes, arguments: tuple[Any, ...]) -> Any:
        key = self._try_compute_key(function_digest, arguments)
        if key is None:
            return function(*arguments)
        entry = self._memo.calls.get(key)
        if entry is not None and not self._is_recording and all(map(self._is_lookup_unchanged, entry[1])):
            return marshal.loads(entry[0])
        if self._is_in_call:
            return function(*arguments)
        self._is_in_call = True
        self._lookups = set() if self._is_recording else None
        try:
            result = function(*arguments)
            # A call that modifies an argument, as `RegisterSchema` does to number the tags, cannot be skipped.
            if self._lookups is not None and self._try_compute_key(function_digest, arguments) == key:
                self._record_call(key, result, self._lookups)
            return result
        finally:
            self._is_in_call = False
            self._lookups = None

    def _try_compute_key(self, function_digest: bytes, arguments: tuple[Any, ...]) -> bytes | None:
        try:
            return function_digest + b"".join(map(self._get_argument_digest, arguments))
        except _SERIALIZATION_ERRORS:
            return None

    def _record_call(self, key: bytes, result: Any, lookups: set[_KernelLookup]) -> None:
        try:
            self._memo.calls[key] = (marshal.dumps(result), tuple(lookups))
        except ValueError:
            return

    def _is_lookup_unchanged(self, lookup: _KernelLookup) -> bool:
        index_digest, operator, metadata = lookup
        table = self._kernel_tables.get(index_digest)
        return table is not None and table.get(operator) == metadata

    def _get_argument_digest(self, argument: object) -> bytes:
        entry = self._digests.get(id(argument))
        if entry is not None:
            return entry[0]
        if type(argument).__name__ in _RECORD_CLASS_NAMES:
            return self._get_record_digest(argument)
        return self._compute_digest(argument)

    def _get_record_digest(self, record: Any) -> bytes:
        if id(record) not in self._digests:
            fields = [getattr(record, name) for name in record.__dataclass_fields__]
            # The order of a set differs between processes.
            fields = [sorted(map(repr, value)) if isinstance(value, (set, frozenset)) else value for value in fields]
            self._digests[id(record)] = (self._compute_digest((type(record).__name__, fields)), record)
        return self._digests[id(record)][0]

    def _get_index_digest(self, index: Any) -> bytes:
        """Return a digest of the `BackendIndex` `index` without its kernels, and start to track their lookups."""
        if id(index) not in self._digests:
            digest = self._compute_digest([value for name, value in vars(index).items() if name != "index"])
            while digest in self._kernel_tables:
                digest = self._compute_digest(digest)
            self._kernel_tables[digest] = {str(operator): repr(kernel) for operator, kernel in index.index.items()}
            self._digests[id(index)] = (digest, index)
            if self._is_recording:
                record_lookup = functools.partial(self._record_lookup, digest)
                object.__setattr__(index, "index", _ObservedMapping(index.index, record_lookup))
        return self._digests[id(index)][0]

    def _record_lookup(self, index_digest: bytes, operator: object) -> None:
        if operator is None:
            self._lookups = None
        elif self._lookups is not None:
            name = str(operator)
            self._lookups.add((index_digest, name, self._kernel_tables[index_digest].get(name)))

    def _get_template_directory(self, manager: Any) -> str:
        """Return the template directory of `manager` relative to the sources, which are the working directory."""
        return _get_relative_path(str(manager.template_dir))

    def _try_compute_digest(self, value: object) -> bytes | None:
        try:
            return self._compute_digest(value)
        except _SERIALIZATION_ERRORS:
            return None

    def _compute_digest(self, value: object) -> bytes:
        """Raise one of _SERIALIZATION_ERRORS if `value` cannot be serialized."""
        if isinstance(value, FunctionType) and not _is_local_function(value):
            value = (value.__module__, value.__qualname__)
        elif isinstance(value, FunctionType):
            code = value.__code__
            variables = [cell.cell_contents for cell in value.__closure__ or ()]
            variables = [self._compute_digest(item) if _is_local_function(item) else item for item in variables]
            # Two lambdas can start on the same line.
            constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
            identity = (value.__module__, value.__qualname__, code.co_firstlineno, code.co_code, code.co_names)
            value = (identity, constants, value.__defaults__, value.__kwdefaults__, variables)
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = self._reducers
        # Without the pickler's memo, the result does not depend on which equal objects are identical.
        pickler.fast = True
        pickler.dump(value)
        return hashlib.sha256(stream.getbuffer()).digest()[:16]


_RECORD_CLASS_NAMES = frozenset(name for names in _RECORD_CLASSES.values() for name in names)


class _ObservedMapping(MutableMapping[Any, Any]):
    """Passes the key of each lookup in `mapping` to `on_access`, and None for any other operation."""

    def __init__(self, mapping: dict[Any, Any], on_access: Callable[[object], None]) -> None:
        self._mapping = mapping
        self._on_access = on_access

    def __contains__(self, key: object) -> bool:
        self._on_access(key)
        return key in self._mapping

    def __getitem__(self, key: Any) -> Any:
        self._on_access(key)
        return self._mapping[key]

    def __iter__(self) -> Iterator[Any]:
        self._on_access(None)
        return iter(self._mapping)

    def __len__(self) -> int:
        self._on_access(None)
        return len(self._mapping)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._on_access(None)
        self._mapping[key] = value

    def __delitem__(self, key: Any) -> None:
        self._on_access(None)
        del self._mapping[key]


@functools.cache
def _get_relative_path(path: str) -> str:
    return os.path.relpath(os.path.realpath(path))


def _is_local_function(value: object) -> bool:
    return isinstance(value, FunctionType) and "<" in value.__qualname__


def _import_existing_modules(names: tuple[str, ...]) -> Iterator[ModuleType]:
    for name in names:
        if os.path.exists(f"{name.replace('.', '/')}.py"):
            yield importlib.import_module(name)
