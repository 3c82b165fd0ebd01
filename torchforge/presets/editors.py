"""`compile_commands.json` and `.clangd` at the checkout's root. Files that the user made are left alone."""

import json
import os
from pathlib import Path

from torchforge.common.errors import Finding
from torchforge.common.files import read_text_if_readable
from torchforge.runtime.files import write_if_changed
lazy from torchforge.resolve.plan import Plan

FILE_NAMES = (".clangd", "compile_commands.json")
_HEADING = "# Written by `forge configure`. Delete this line to keep your own edits.\n"
# clangd also drops the value that follows one of these when it knows the option; the rest are listed by shape.
_NVCC_ONLY = [
    "-forward-unknown-to-host-compiler", "-ccbin*", "-gencode*", "--generate-code*", "arch=*", "-Xfatbin*",
    "-compress-*", "-Xcudafe*", "--diag_suppress*", "--expt-*", "-Xcompiler*", "-Xptxas*", "-rdc*", "--threads*",
    "--options-file*", "-lineinfo", "-static-global-template-stub*",
]  # fmt: skip
_GCC_ONLY = ["-mno-avx256-split-*", "-fabi-version=*"]


def write_editor_files(plan: Plan) -> list[Finding]:
    root = plan.checkout.root
    config, database = (root / name for name in FILE_NAMES)
    if _is_ours(config) or not os.path.lexists(config):
        write_if_changed(config, _HEADING + "---\n".join(map(_as_yaml, _clangd_fragments(plan))))
    target = plan.build_dir.relative_to(root) / database.name
    if not os.path.lexists(database) or (_is_ours(database) and database.readlink() != target):
        partial = plan.build_dir / "compile_commands.link"
        partial.unlink(missing_ok=True)
        partial.symlink_to(target)
        partial.replace(database)
    return [
        Finding(
            "editor-file-kept",
            "note",
            f"{path.name} was not written by forge, so it was left as it is.",
            fix=f"Delete it to get forge's, or point your editor at {target}.",
        )
        for path in (config, database)
        if not _is_ours(path)
    ]


def own_files(root: Path) -> list[str]:
    return [name for name in FILE_NAMES if _is_ours(root / name) or not os.path.lexists(root / name)]


def remove_editor_files(root: Path) -> None:
    for path in filter(_is_ours, (root / name for name in FILE_NAMES)):
        path.unlink()


def _is_ours(path: Path) -> bool:
    if path.name == ".clangd":
        return read_text_if_readable(path).startswith(_HEADING)
    return path.is_symlink() and path.readlink().match("build/*/compile_commands.json")


def _clangd_fragments(plan: Plan) -> list[dict[str, dict[str, object]]]:
    environment, toolkit = plan.settings.environment, plan.chosen.toolkit
    search_path = os.pathsep.join(environment.get(name, "") for name in ("CPATH", "CPLUS_INCLUDE_PATH"))
    general = {
        "CompilationDatabase": str(plan.build_dir.relative_to(plan.checkout.root)),
        "Add": [
            "-Wno-unknown-warning-option",
            *(f"-isystem{entry}" for entry in search_path.split(os.pathsep) if entry),
        ],
        "Remove": _GCC_ONLY,
    }
    # A CPU kernel is compiled through wrappers, so it has no command of its own to define these.
    kernels = {"PathMatch": r"aten/src/ATen/native/(quantized/cpu/kernels|cpu)/[^/]*"}
    fragments: list[dict[str, dict[str, object]]] = [
        {"CompileFlags": dict(general)},
        {"If": dict(kernels), "CompileFlags": {"Add": ["-DCPU_CAPABILITY=DEFAULT", "-DCPU_CAPABILITY_DEFAULT"]}},
    ]
    if toolkit:
        cuda = [
            "-xcuda",
            f"--cuda-path={toolkit.sdk_root}",
            "--cuda-host-only",
            "-nocudalib",
            "-Wno-unknown-cuda-version",
        ]
        cuda += [f"-isystem{folder}" for folder in toolkit.include_dirs if folder != Path("/usr/include")]
        fragments.append(
            {
                "If": {"PathMatch": r".*\.cuh?"},
                "CompileFlags": {"Compiler": "clang++", "Add": cuda, "Remove": [*_NVCC_ONLY, "-x"]},
            }
        )
    return fragments


def _as_yaml(fragment: dict[str, dict[str, object]]) -> str:
    """A JSON value is a YAML value, which takes care of quoting."""
    lines = []
    for section, members in fragment.items():
        lines += [
            f"{section}:",
            *(f"  {key}: {json.dumps(value, ensure_ascii=False)}" for key, value in members.items()),
        ]
    return "\n".join(lines) + "\n"
