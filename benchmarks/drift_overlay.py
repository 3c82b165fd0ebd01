"""usage: drift_overlay.py CHECKOUT BUILD_DIRECTORY

Compares what the overlay derives from a tree's CMake files, and what `torch_layout.py` restates, with what CMake itself
produced. CHECKOUT has its submodules, and BUILD_DIRECTORY is a CPU source build of it that is configured.
"""

import json
import posixpath
import re
import shlex
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from torchforge.backends.overlay.engine import history, naming, torch_layout
from torchforge.backends.overlay.engine.analysis.include_graph import is_code
from torchforge.backends.overlay.engine.analysis.roles import Role, get_role, is_source
from torchforge.backends.overlay.engine.cmake_model.custom_commands import get_script_path
from torchforge.backends.overlay.engine.cmake_model.evaluator import trace_commands
from torchforge.backends.overlay.engine.cmake_model.model import create_model
from torchforge.backends.overlay.engine.cmake_model.targets import parse_macros
from torchforge.backends.overlay.engine.cmake_model.values import BUILD_ROOT, SOURCE_ROOT, is_resolved, matches_pattern
from torchforge.backends.overlay.engine.configured_headers import find_template_directory
from torchforge.backends.overlay.engine.definitions import infer_options, select_macros
from torchforge.backends.overlay.engine.membership import TargetMembership
from torchforge.backends.overlay.engine.third_party import (
    get_first_party_includes,
    get_header_provider,
    get_third_party_includes,
)
from torchforge.backends.overlay.engine.wheel import parse_configured_macros
from torchforge.common.files import read_text_if_readable
from torchforge.runtime.workspace import read_cmake_cache

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*[<"]([^>"\s]+)', re.M)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?:if|el)(?:.*\\\n)*.*", re.M)
_VARIANT_WRAPPER = re.compile(r"(.*\.cpp)\.([A-Z0-9]+)\.cpp")
_MAX_EXAMPLES = 3


class Compilation(NamedTuple):
    target: str
    path: str
    """Relative to the checkout. A generated source has the path that it would have there."""
    variant: str
    arguments: list[str]


class SourceBuild:
    """A configured build, and the overlay's model of the same tree under the options that the build reveals."""

    def __init__(self, root: Path, build_directory: Path) -> None:
        self.root, self.build_directory = root.resolve(), build_directory.resolve()
        self.tracked_files = set(history.list_blob_hashes(self.root, "HEAD"))
        self.ninja_text = read_text_if_readable(self.build_directory / "build.ninja")
        self.library_files = self._read_library_files()
        self.all_compilations = list(self._read_compilations())
        self.global_flags = self._read_global_flags()
        self.options = self._infer_options()
        steps = trace_commands(lambda path: read_text_if_readable(self.root / path), self.options, self.tracked_files)
        self.model = create_model(steps, self.library_files.__contains__)
        sources = sorted(filter(is_source, self.tracked_files))
        self.membership = TargetMembership(self.model["targets"], lambda: sources)
        executables = set(re.findall(r": \w+_EXECUTABLE_LINKER__(\S+)_[A-Za-z]* ", self.ninja_text))
        self.compilations = [
            compilation
            for compilation in self.all_compilations
            if not compilation.path.startswith(torch_layout.THIRD_PARTY_PREFIXES)
            and compilation.target not in executables
            and get_role(compilation.path) != Role.SEPARATE_PROGRAM
        ]

    @cached_property
    def code(self) -> dict[str, str]:
        """The text of PyTorch's own C++ files that a wheel can contain."""
        paths = (path for path in self.tracked_files if is_code(path) and get_role(path) in (Role.SOURCE, Role.HEADER))
        return {path: read_text_if_readable(self.root / path) for path in paths}

    @cached_property
    def conditional_macros(self) -> set[str]:
        """The identifiers in preprocessor conditions."""
        lines = (line for text in self.code.values() for line in _DIRECTIVE.findall(text))
        return set(re.findall(r"\w+", "\n".join(lines)))

    def is_used(self, macro: str) -> bool:
        return macro in self.conditional_macros or any(macro in text for text in self.code.values())

    def get_relative_path(self, path: str) -> str:
        """Return `path` relative to the build directory or the checkout, or unchanged if it is in neither."""
        path = f"{posixpath.normpath(path)}/"
        return path.removeprefix(f"{self.build_directory}/").removeprefix(f"{self.root}/").removesuffix("/")

    def _read_library_files(self) -> dict[str, str]:
        rule = r"^build (\S+)[^:\n]*: \w+_(?:SHARED|MODULE)_LIBRARY_LINKER__(\S+)_[A-Za-z]* "
        return {target: posixpath.basename(file) for file, target in re.findall(rule, self.ninja_text, re.M)}

    def _read_compilations(self) -> Iterator[Compilation]:
        for entry in json.loads((self.build_directory / "compile_commands.json").read_text()):
            target = re.search(r"CMakeFiles/([^/\s]+)\.dir/", entry.get("output") or entry["command"])
            path = self.get_relative_path(entry["file"])
            wrapper = _VARIANT_WRAPPER.fullmatch(path)
            # shlex would take several seconds, and only a few definitions are quoted.
            arguments = entry["command"].replace('\\"', "\0").replace('"', "").replace("\0", '"').split()
            if target:
                yield Compilation(target[1], wrapper[1] if wrapper else path, wrapper[2] if wrapper else "", arguments)

    def _read_global_flags(self) -> list[str]:
        """Return the flags that a wheel of this build would record."""
        text = read_text_if_readable(self.build_directory / "caffe2/core/macros.h")
        match = re.search(r'"CXX_FLAGS", (?:R"\w*\(|")(.*?)(?:\)\w*)?"}', text)
        return match[1].split() if match else []

    def _infer_options(self) -> dict[str, str]:
        paths = [f"{root}{name}" for name in torch_layout.SHIPPED_CONFIGURED_HEADERS for root in ("", "aten/src/")]
        texts = [read_text_if_readable(base / path) for path in paths for base in (self.build_directory, self.root)]
        macros = parse_configured_macros(texts) | dict.fromkeys(parse_macros((), self.global_flags), "1")
        # In a wheel, Caffe2Targets.cmake lists these.
        dependent = next((c for c in self.all_compilations if c.target == "torch"), None)
        macros |= dict.fromkeys(parse_macros((), dependent.arguments if dependent else ()), "1")
        file_names = [posixpath.basename(compilation.path) for compilation in self.all_compilations]
        options = infer_options(macros, [*file_names, *self.library_files.values()], lambda symbol: False)
        # The user's other choices leave no evidence, because every wheel has their defaults.
        cache = read_cmake_cache(self.build_directory)
        switches = {name: value for name, value in cache.items() if re.fullmatch(r"(USE|BUILD)_\w+", name)}
        return switches | options | {"USE_CUDA": "OFF", "BUILD_TEST": switches.get("BUILD_TEST", "OFF")}


def check_overlay_assumptions(root: Path, build_directory: Path) -> list[str]:
    """Return one line for each mismatch between the overlay's view of `root` and the build in `build_directory`."""
    build = SourceBuild(root, build_directory)
    checks = (check_generators, check_libraries, check_flags, check_macros, check_includes, check_table)
    return [f"overlay: {mismatch}" for check in checks for mismatch in check(build)]


def check_generators(build: SourceBuild) -> Iterator[str]:
    rules = defaultdict(list)
    pattern = r"^build ([^\n]*?): CUSTOM_COMMAND ([^\n]*)\n  COMMAND = ([^\n]*)"
    for outputs, inputs, command in re.findall(pattern, build.ninja_text, re.M):
        # forge runs some generators through its tracer.
        command = re.sub(r"\S+ steps\.traced \S+ \S+", "", command)
        if match := re.fullmatch(r"cd (\S+) && \S*python[\d.]* (.*)", command):
            arguments = shlex.split(match[2])
            rules[get_script_path(arguments)].append((match[1], arguments, inputs.split(), outputs.split()))
    for name, generator in torch_layout.GENERATORS.items():
        rule, actual_rules = build.model["generators"].get(name), rules[generator.script]
        if not (rule and actual_rules):
            yield f"{generator.script} has no rule in {'build.ninja' if rule else 'the evaluated CMake files'}"
            continue
        derived = [[posixpath.normpath(_substitute_roots(build, a)) for a in command] for command in rule["commands"]]
        for directory, arguments, inputs, outputs in actual_rules:
            if list(map(posixpath.normpath, arguments)) not in derived:
                yield f"CMake runs `{shlex.join(arguments)}`, but forge derives `{shlex.join(derived[0])}`"
            if build.get_relative_path(directory):
                yield f"{generator.script} runs in {directory}, not in the checkout's root"
            tracked = build.tracked_files.intersection(map(build.get_relative_path, inputs))
            unknown = [p for p in tracked if not any(matches_pattern(p, other) for other in rule["dependencies"])]
            yield from _report(f"inputs of {generator.script} are not predicted", unknown)
            headers = [path for path in map(build.get_relative_path, outputs) if path.startswith("torch/csrc/")]
            unknown = [path for path in headers if path.endswith(".h") and naming.get_header_generator(path) != name]
            yield from _report(f"outputs of {generator.script} do not match its header_pattern", unknown)
        options = [a.partition("=")[0] for a in generator.added_arguments if a.startswith("--")]
        script = read_text_if_readable(build.root / generator.script)
        yield from _report(
            f"options are not accepted by {generator.script}", [o for o in options if f'"{o}"' not in script]
        )
    generated = [
        c.path for c in build.compilations if c.path.startswith("torch/") and c.path not in build.tracked_files
    ]
    unknown = [path for path in generated if not torch_layout.IN_TREE_BUILD_OUTPUT.search(path)]
    yield from _report("generated sources do not match LEFT_BY_A_BUILD", unknown)


def check_libraries(build: SourceBuild) -> Iterator[str]:
    for name in (torch_layout.C10, torch_layout.CPU, torch_layout.PYTHON):
        if name not in build.library_files:
            yield f"the build has no library target {name}"
    for name in {compilation.target for compilation in build.compilations} & build.library_files.keys():
        patterns = [posixpath.basename(pattern.format(name)) for pattern in torch_layout.LIBRARY_FILES]
        if not any(matches_pattern(build.library_files[name], pattern) for pattern in patterns):
            yield f"LIBRARY_FILES does not match {build.library_files[name]}, the file of target {name}"
    tracked = [compilation for compilation in build.compilations if compilation.path in build.tracked_files]
    yield from _report(
        "compiled sources are not classified as sources", [c.path for c in tracked if not is_source(c.path)]
    )
    kernels = [c.path for c in build.compilations if bool(c.variant) != bool(torch_layout.KERNEL_SOURCE.match(c.path))]
    yield from _report("sources disagree with KERNEL", kernels)
    unlisted = [
        c.path for c in tracked if not c.variant and c.target not in build.membership.get_listing_targets(c.path)
    ]
    yield from _report("sources are not listed for their target", unlisted)
    for name in torch_layout.HEADER_ONLY_SUBMODULES:
        prefix = f"{torch_layout.THIRD_PARTY_DIRECTORY}{name}/"
        yield from _report(
            f"sources are in HEADER_ONLY {name}", [c.path for c in build.all_compilations if c.path.startswith(prefix)]
        )


def check_flags(build: SourceBuild) -> Iterator[str]:
    if torch_layout.FLAGS_MARKER.decode() not in build.global_flags:
        yield "the recorded compiler flags lack FLAGS_MARKER"
    mismatches = defaultdict(list)
    for compilation in build.compilations:
        target = build.model["targets"].get(compilation.target)
        if target is None or compilation.path.endswith(".c"):
            continue
        if compilation.variant not in ("", *torch_layout.VARIANT_FLAGS):
            mismatches[f"have the variant {compilation.variant}, which VARIANT_FLAGS lacks"].append(compilation.path)
            continue
        expected = {*target["cxx_options"], *torch_layout.VARIANT_FLAGS.get(compilation.variant, ())}
        actual = {a.replace("=gnu++", "=c++") for a in compilation.arguments if a.startswith("-std=")}
        actual.update(filter(torch_layout.TARGET_OPTION.fullmatch, compilation.arguments))
        if not any(argument.startswith("-std=") for argument in actual):
            # CMake omits the flag if it is the compiler's default.
            expected = {argument for argument in expected if not argument.startswith("-std=")}
        # AVX-512 implies -mf16c, which the overlay names for compilers that do not know that.
        if difference := (actual ^ expected) - ({"-mf16c"} if compilation.variant == "AVX512" else set()):
            mismatches[f"of {compilation.target} differ in {' '.join(sorted(difference))}"].append(compilation.path)
    for problem, paths in mismatches.items():
        yield from _report(f"sources {problem}", paths)


def check_macros(build: SourceBuild) -> Iterator[str]:
    """A macro counts if PyTorch's own code mentions it."""
    recorded = parse_macros(torch_layout.EXTRA_DEFINITIONS, build.global_flags)
    mismatches = defaultdict(list)
    for compilation in (c for c in build.compilations if c.path in build.tracked_files):
        actual = parse_macros((), [a for a in compilation.arguments if a.startswith("-D")])
        derived = recorded | select_macros(build.model["definitions"], compilation.target, compilation.path)
        for name, text in actual.items():
            if derived.get(name) != text and is_resolved(derived.get(name, "")):
                mismatches[name, f"get -D{text} from CMake but not from forge"].append(compilation.path)
        # Any other extra macro can be the result of a search, which succeeds on the machine that builds a wheel.
        for name in derived.keys() - actual.keys() - recorded.keys():
            if build.options.get(name) == "OFF":
                mismatches[name, f"get -D{name} from forge but not from CMake"].append(compilation.path)
    from_wheel = re.compile(rf"CPU_CAPABILITY\w*|HAVE_\w+_CPU_DEFINITION|{'|'.join(torch_layout.DEFINITION_IF_SYMBOL)}")
    for (name, problem), paths in mismatches.items():
        if not from_wheel.fullmatch(name) and build.is_used(name):
            yield from _report(f"sources {problem}", paths)


def check_includes(build: SourceBuild) -> Iterator[str]:
    """Each header that PyTorch's code includes, and that the build finds in the checkout, has to be the same file."""
    derived = [build.root / path for path in get_first_party_includes(build.model)]
    derived += get_third_party_includes(build.root, build.model, {})
    actual: dict[Path, None] = {}
    for arguments in {c.target: c.arguments for c in build.compilations}.values():
        for name in re.findall(r"(?<!\S)(?:-I|-isystem )(\S+)", " ".join(arguments)):
            directory = Path(posixpath.normpath(name))
            if directory.is_relative_to(build.root) and not directory.is_relative_to(build.build_directory):
                actual[directory] = None
    names = {name for text in build.code.values() for name in _INCLUDE.findall(text) if not name.startswith(".")}
    actual_files, derived_files = _resolve_headers(names, actual), _resolve_headers(names, derived)
    missing, misattributed = [], []
    for name, files in actual_files.items():
        if not set(derived_files.get(name, [])[:1]) & set(files):
            missing.append(f"{name} ({files[0].relative_to(build.root)})")
        provider = get_header_provider(build.model, name)
        is_third_party = all(file.is_relative_to(build.root / torch_layout.THIRD_PARTY_DIRECTORY) for file in files)
        if provider and is_third_party and not any(file.is_relative_to(build.root / provider) for file in files):
            misattributed.append(f"{name} ({provider})")
    yield from _report("headers are not found where CMake's include directories have them", missing)
    yield from _report("headers are attributed to the wrong submodule", misattributed)
    for name in torch_layout.CONFIGURED_HEADERS:
        is_configured = any((directory / f"{name}.in").exists() for directory in actual)
        if is_configured and not find_template_directory(derived, name):
            yield f"the template of {name} is not on the include path"


def check_table(build: SourceBuild) -> Iterator[str]:
    """Check the paths and names in `torch_layout` that the other checks do not exercise.

    NATIVE_FOLDERS covers every supported release, so `check_libraries` only requires it to contain every source.
    """
    paths = [
        *torch_layout.WATCHED_PATHS,
        *torch_layout.THIRD_PARTY_PREFIXES,
        *(path for path in torch_layout.INTERNED_STRING_HEADERS if path != torch_layout.INTERNED_STRINGS),
        *(torch_layout.CMAKE_MODULES, torch_layout.CHECKED_HEADERS, torch_layout.UFUNC_DIRECTORY),
    ]
    absent = [path for path in paths if not (build.root / path).exists()]
    yield from _report("paths of torch_layout do not exist", absent)
    if torch_layout.INTERNED_STRINGS not in build.ninja_text:
        yield f"no rule generates {torch_layout.INTERNED_STRINGS}"
    identifiers = {
        "aten/src/ATen/native/DispatchStub.h": (torch_layout.OPT_IN_MACRO, "struct DispatchStub"),
        "torch/library.h": ("Library& _impl(", "_RegisterOrVerify"),
    }
    for path, expected in identifiers.items():
        text = read_text_if_readable(build.root / path)
        yield from _report(f"names are not in {path}", [name for name in expected if name not in text])


def _resolve_headers(names: Iterable[str], directories: Iterable[Path]) -> dict[str, list[Path]]:
    """By name, the files with that name below `directories`, in search order."""
    by_first_part = defaultdict(list)
    for name in names:
        by_first_part[name.partition("/")[0]].append(name)
    files = defaultdict(list)
    for directory in filter(Path.is_dir, directories):
        for entry in directory.iterdir():
            for name in by_first_part.get(entry.name, ()):
                if (directory / name).is_file():
                    files[name].append(directory / name)
    return files


def _substitute_roots(build: SourceBuild, argument: str) -> str:
    return argument.replace(BUILD_ROOT, str(build.build_directory)).replace(SOURCE_ROOT, str(build.root))


def _report(problem: str, items: Iterable[str]) -> Iterator[str]:
    if unique := sorted(set(items)):
        yield f"{len(unique)} {problem}: {', '.join(unique[:_MAX_EXAMPLES])}"


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    lines = check_overlay_assumptions(Path(sys.argv[1]), Path(sys.argv[2]))
    print("\n".join(lines) or "The overlay's assumptions hold.")
    sys.exit(bool(lines))
