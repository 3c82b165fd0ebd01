"""Select, build and run the C++ test programs in the build's `bin` directory."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchforge.backends.interface import Backend, BuildOptions
from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.project.child_process import run_child
from torchforge.tools.compile_commands import find_objects_by_source
from torchforge.tools.process import run_captured
from torchforge.workflows.testing.expression import Expression, parse_expression

_TEST_PROGRAM_NAME = re.compile(r"(^|_)test(_|$)|Test$")
_CMAKE_TARGET_DIRECTORY = re.compile(r"CMakeFiles/([^/]+)\.dir/")
# `--gtest_list_tests` prints a line for each suite, followed by an indented line for each of its cases.
_GTEST_SUITE = re.compile(r"^(?P<suite>\S+\.)(?: .*)?\n(?P<cases>(?:  \S.*\n)+)", re.MULTILINE)
_LIST_PROGRAMS_FIX = "`forge test --cpp --dry-run` lists the programs."


def select_programs(backend: Backend, names: Sequence[str]) -> list[str]:
    """Return the programs for `names`, each of which names a program or a source. By default, return all tests."""
    configuration = backend.configuration
    if configuration.variables.get("BUILD_TEST") != "ON":
        raise ForgeError(
            "cpp-tests-off",
            f"The {configuration.preset} build has no C++ tests.",
            fix="Configure with `-D BUILD_TEST=1`, or add -tests to the preset's name.",
        )
    programs = sorted(
        target.removeprefix("bin/")
        for target, rule in configuration.ninja.list_targets().items()
        if target.startswith("bin/") and "EXECUTABLE_LINKER" in rule
    )
    if not names:
        return [program for program in programs if _TEST_PROGRAM_NAME.search(program)]
    return list(dict.fromkeys(_resolve_program(backend, name, programs) for name in names))


def build_programs(backend: Backend, programs: Sequence[str]) -> None:
    """Build only `programs` and their dependencies. A test of c10, for example, does not need the rest of PyTorch."""
    backend.build(BuildOptions(programs, backend.configuration.records_directory, compile_only=True))


def run_cpp_tests(
    backend: Backend, keyword: str | None, programs: Sequence[str], extra_arguments: Sequence[str]
) -> int:
    """Run the tests in `programs` that match `keyword`, and return the status of the first program that fails."""
    expression = parse_expression(keyword) if keyword else None
    commands = {}
    for program in programs:
        command = _create_command(backend, backend.configuration.build_dir / "bin" / program, expression)
        if command:
            commands[program] = command
    if not commands:
        cause = f"The {backend.configuration.preset} build has no C++ test programs."
        if keyword:
            cause = f"No C++ test matches -k {keyword!r}."
        raise ForgeError("no-test-matches", cause, fix=_LIST_PROGRAMS_FIX)

    failure_statuses = {}
    for program, command in commands.items():
        backend.reporter.log_info(f"Running {program}.")
        status = run_child(backend, [*command, *extra_arguments], backend.root)
        if status != 0:
            failure_statuses[program] = status
    summary = f"Test programs: {len(commands) - len(failure_statuses)} passed, {len(failure_statuses)} failed."
    backend.reporter.log_info(" ".join([summary, *failure_statuses]))
    return next(iter(failure_statuses.values()), 0)


def _resolve_program(backend: Backend, name: str, programs: list[str]) -> str:
    """Return the one of `programs` that `name` identifies, either directly or as one of its sources."""
    path = Path(name)
    source = (backend.root / path).resolve()
    candidates: list[str] = []
    if source.is_file():
        for object_file in find_objects_by_source(backend.configuration.build_dir, [source]).get(source, []):
            candidates += _CMAKE_TARGET_DIRECTORY.findall(object_file)
    # The programs of c10 are named after their source, with a prefix.
    candidates += [path.name, path.stem, f"c10_{path.stem}"]
    for candidate in candidates:
        if candidate in programs:
            return candidate
    fix = suggest_closest(path.stem, programs) + _LIST_PROGRAMS_FIX
    raise ForgeError("no-test-matches", f"There is no C++ test program '{name}'.", fix=fix)


def _create_command(backend: Backend, program: Path, expression: Expression | None) -> list[str] | None:
    """Return the command that runs the tests of `program` that match `expression`, or None if none matches.

    The expression is matched against the program's name and the name of each GoogleTest case.
    """
    command = [str(program)]
    if expression is None:
        return command
    cases = _list_gtest_cases(backend, program)
    # A program that lists no cases is matched by its name alone.
    matching_cases = [case for case in cases or [""] if expression.matches_name(f"{program.name} {case}")]
    if not matching_cases:
        return None
    if len(matching_cases) < len(cases):
        command.append(f"--gtest_filter={':'.join(matching_cases)}")
    return command


def _list_gtest_cases(backend: Backend, program: Path) -> list[str]:
    result = run_captured([program, "--gtest_list_tests"], cwd=backend.root, env=backend.get_child_environment())
    cases = []
    for match in _GTEST_SUITE.finditer(result.stdout):
        cases += [match["suite"] + line.split()[0] for line in match["cases"].splitlines()]
    return cases
