"""The CPU time of a formula's edit and of a new operator over a wheel, each time with code that no cache has seen.

    python benchmarks/overlay_generated.py CHECKOUT [--formulas N] [--operators N] [--verify]

CHECKOUT is configured with `--preset wheel-dev --prepare wait` and has no edits; it is edited and restored. A later
round can use precompiled headers that an earlier one created, so every round is shown. With --verify, the generators
also run in full after each build, and their output must be the same.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from measure import FORGE, print_result, run_forge_json, run_timed

from torchforge.backends.overlay.engine.ninja_file import SUPPORT_DIRECTORY
from torchforge.runtime.digest import compute_digest

SCHEMAS, FORMULAS = "aten/src/ATen/native/native_functions.yaml", "tools/autograd/derivatives.yaml"
KERNEL = "aten/src/ATen/native/Scaled.cpp"
SINH = "self: grad * self.cosh().conj()"


def edit_formula(texts, number):
    check = f"assert torch.autograd.grad(x.sinh(), x)[0].item() == {number}"
    return {FORMULAS: texts[FORMULAS].replace(SINH, f"{SINH} * {number}")}, check


def add_operator(texts, number):
    name = f"scaled{number}"
    schema = f"\n- func: {name}(Tensor self) -> Tensor\n  variants: function, method\n  dispatch:\n    CPU: {name}\n"
    derivative = f"\n- name: {name}(Tensor self) -> Tensor\n  self: grad * {number}\n  result: auto_linear\n"
    kernel = f"#include <ATen/core/Tensor.h>\n#include <ATen/ops/{name}_native.h>\n"
    kernel += f"at::Tensor at::native::{name}(const Tensor& self) {{ return self.mul({number}); }}\n"
    check = f"assert torch.autograd.grad(torch.{name}(x) + x.{name}(), x)[0].item() == {2 * number}"
    return {SCHEMAS: texts[SCHEMAS] + schema, FORMULAS: texts[FORMULAS] + derivative, KERNEL: kernel}, check


def verify_generated_code(tree):
    """Exit unless a full run of each generator that reused the base commit's results has the same output."""
    generated_directory = Path(run_forge_json(tree, "status")["build_dir"], "overlay/generated")
    formulas_digest = compute_digest((tree / FORMULAS).read_bytes(), 64)
    for request_path in generated_directory.glob("*-edit.request"):
        request = json.loads(request_path.read_text())
        if not request["reuses_base"] or request["edits"].get(FORMULAS) != formulas_digest:
            continue
        with tempfile.TemporaryDirectory() as directory:
            text = json.dumps(request | {"reuses_base": False}).replace(str(generated_directory), directory)
            Path(directory, "full.request").write_text(text)
            run_timed([sys.executable, "-B", SUPPORT_DIRECTORY / "run_generator.py", f"{directory}/full.request"], tree)
            expected = json.loads(Path(directory, "full.outputs").read_text())
        expected = {path: digest for path, digest in expected.items() if not path.endswith("Everything.cpp")}
        actual = json.loads(request_path.with_suffix(".outputs").read_text())
        if actual != expected:
            sys.exit(f"{request_path.stem} differs from a full run: {sorted(dict(actual.items() ^ expected.items()))}")
        print(f"{request_path.stem}: {len(actual)} files equal those of a full run", flush=True)


def measure_edit(tree, edit, should_verify):
    texts = {path: (tree / path).read_text() for path in (SCHEMAS, FORMULAS)}
    files, check = edit(texts, time.time_ns() % 10**6)
    try:
        for path, text in files.items():
            (tree / path).write_text(text)
        seconds = run_timed([*FORGE, "build"], tree).cpu
        run_timed(
            [*FORGE, "run", "python", "-c", f"import torch; x = torch.zeros(1, requires_grad=True); {check}"], tree
        )
        if should_verify:
            verify_generated_code(tree)
    finally:
        (tree / KERNEL).unlink(missing_ok=True)
        for path, text in texts.items():
            (tree / path).write_text(text)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve())
    parser.add_argument("--formulas", type=int, default=6)
    parser.add_argument("--operators", type=int, default=2)
    parser.add_argument("--verify", action="store_true")
    options = parser.parse_args()
    for case, target, edit, rounds in (
        ("A formula", "under 15 s", edit_formula, options.formulas),
        ("A new operator", "under 40 s", add_operator, options.operators),
    ):
        times = [measure_edit(options.checkout, edit, options.verify) for _ in range(rounds)]
        print_result(case, target, ", ".join(f"{seconds:.0f} s" for seconds in times))


if __name__ == "__main__":
    main()
