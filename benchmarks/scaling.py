"""forge's own memory and time on a real build graph, and on one ten times its size.

    python benchmarks/scaling.py CHECKOUT    # one that `forge build` has built

The larger graph is ten renamed copies of the real one, with its compile commands and its log.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from measure import print_result, run_forge_json, run_timed

from torchforge.reports.timings import mark_build_start

# Everything that forge itself does with a whole graph; the rest of a command is ninja's.
WORK = """
import sys, types
from pathlib import Path
import torchforge.cli.commands.build
from torchforge.reports import profile, timings
from torchforge.tools.compile_commands import find_objects_by_source
state = types.SimpleNamespace(build_dir=Path(sys.argv[1]), preset="scaled")
timings.record_build(state.build_dir)
find_objects_by_source(state.build_dir, [Path("/LerpKernel.cpp")])
report = profile.load_last_profile(state)
report.render_html(), report.render_trace()
print(Path("/proc/self/status").read_text())
"""


def measure_scaled_graph(build_dir, directory, copies):
    (directory / "forge").mkdir(parents=True)
    (directory / ".ninja_log").touch()
    mark_build_start(directory)
    edges = [line for line in (build_dir / "build.ninja").read_text().splitlines() if line.startswith("build ")]
    log = [line.split("\t") for line in (build_dir / ".ninja_log").read_text().splitlines()[1:]]
    with (directory / "build.ninja").open("w") as graph, (directory / ".ninja_log").open("a") as times:
        for copy in range(copies):
            for edge in edges:
                plain = edge.replace("${cmake_ninja_workdir}", "").replace(f"{build_dir}/", "")
                graph.write(re.sub(r"(?<!:) (?=[^|])", f" {copy}/", plain) + "\n")
            times.writelines(f"{a}\t{b}\t{mtime}\t{copy}/{name}\t{copy}{key}\n" for a, b, mtime, name, key in log)
    (directory / "compile_commands.json").write_text((build_dir / "compile_commands.json").read_text() * copies)
    cost = run_timed([sys.executable, "-c", WORK, directory], None)
    # The peak that wait4 reports starts from this script's own, which has just held the large files.
    return cost._replace(megabytes=int(re.findall(r"VmHWM:\s*(\d+)", cost.output)[0]) / 1024)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    real = Path(run_forge_json(parser.parse_args().checkout, "status")["build_dir"])
    with tempfile.TemporaryDirectory() as scratch:
        one, ten = (measure_scaled_graph(real, Path(scratch, str(copies)), copies) for copies in (1, 10))
    print_result(
        "forge itself",
        "under 100 MB, and linear",
        f"{one.megabytes:.0f} MB and {one.cpu:.2f} s; at ten times, {ten.megabytes:.0f} MB and {ten.cpu:.2f} s",
    )
