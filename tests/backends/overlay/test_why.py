"""What `forge why` reports for each kind of file."""

import json

from mini_torch import KERNEL, NATIVE, OPS, SCHEMAS
from support import write_file


def test_reports_route_of_each_file_before_any_edit(mini, tmp_path):
    overlaid_paths = [OPS, KERNEL, f"{NATIVE}/Ops.h", f"{NATIVE}/New.cpp", SCHEMAS, "CMakeLists.txt"]
    unused_paths = ["test/test_scale.py", f"{NATIVE}/Unbuilt.cpp", f"{NATIVE}/mps/A.mm", str(tmp_path / "Outside.cpp")]
    expected_routes = {
        "torch/nn/__init__.py": "live",
        **dict.fromkeys(overlaid_paths, "overlay"),
        **dict.fromkeys(unused_paths, "none"),
        **dict.fromkeys(["third_party/fmt", "version.txt"], "source"),
    }
    files = mini.run_forge_json("why", *expected_routes)["files"]
    assert {path: file["route"] for path, file in files.items()} == expected_routes
    assert files[SCHEMAS]["seconds"] > files[OPS]["seconds"] > files["torch/nn/__init__.py"]["seconds"] == 0
    assert files[f"{NATIVE}/Ops.h"]["steps"] > 2


def test_reports_missing_header_of_active_include(mini):
    includes = "#if SAUCE == 3\n#include <gloo/a.h>\n#else\n#include <other.h>\n#endif"
    mini.replace_text(OPS, "#include <stdlib.h>", includes)
    document = mini.run_forge_json("why", OPS)
    assert document["seconds"] is None
    assert document["files"][OPS]["route"] == "source"
    assert "it needs gloo/a.h" in document["files"][OPS]["reason"]


def test_previews_report_missing_header_as_refusal(mini):
    mini.replace_text(OPS, "#include <stdlib.h>", "#include <gloo/context.h>")
    for command in (["why"], ["build", "--dry-run"]):
        result = mini.run_forge(*command, "--json", check=False)
        assert result.returncode == 1
        assert "it needs gloo/context.h" in json.loads(result.stdout)["findings"][0]["cause"]


def test_dry_run_lists_sources_when_configuration_is_outdated(clone):
    clone.run_forge("configure", "--preset", "wheel")
    clone.replace_text(OPS, "#include <stdlib.h>", "#include <stdio.h>\n#include <stdlib.h>")
    write_file(clone.root / "forge.toml", "jobs = 1\n")
    steps = clone.run_forge_json("build", "--dry-run")["steps"]
    assert steps[0].startswith("Checking the configuration")
    assert steps[1:] == [f"Compiling {OPS} into the overlay"]


def test_refused_edit_has_source_route(mini):
    mini.replace_text("CMakeLists.txt", "CMAKE_CXX_STANDARD 20", "CMAKE_CXX_STANDARD 23")
    assert mini.run_forge_json("why", "CMakeLists.txt")["files"]["CMakeLists.txt"]["route"] == "source"


def test_forecast_omits_objects_that_are_up_to_date(mini):
    write_file(mini.root / "aten/src/ATen/native/sparse/Added.cpp", "int get_added() { return 1; }\n")
    mini.run_forge("build")
    mini.replace_text(OPS, "#include <stdlib.h>", "#include <stdio.h>\n#include <stdlib.h>")
    assert mini.run_forge_json("why")["steps"] == [f"objects/{OPS}.o"]
