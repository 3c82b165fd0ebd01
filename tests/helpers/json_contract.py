"""Compares each `--json` document that a test receives with the documented fields."""

from torchforge.cli.json_fields import CONFIGURATION, FIELDS, WITH_CONFIGURATION

# The documented fields that a successful command prints only for some flags, presets or results.
CONDITIONAL_FIELDS = {
    "compat": {"releases"},
    "configure": {"wheel", "presets_file", "cmake_preset"},
    "doctor": {"wheel", "report"},
    "inspect": {"code"},
    "status": {"wheel"},
    "sync": {"upstream_cost", "preset"},
    "test": {"failures", "unfinished", "base", "verdicts", "programs"},
    "why": {"files", "if_edited"},
}
# The flags with which a command prints a subset of its fields.
PARTIAL_OUTPUT_FLAGS = {"compat": "--all", "sync": "--undo", "test": "--cpp"}


def assert_documented_fields(arguments, document, is_success):
    """Assert that `document` has no undocumented field, and after a success that it lacks no documented one."""
    command = next(argument for argument in arguments if argument in FIELDS)
    documented_fields = set(FIELDS[command])
    if command in WITH_CONFIGURATION:
        documented_fields.update(CONFIGURATION)
    assert document.keys() - documented_fields - {"findings"} == set(), f"undocumented in forge {command} --json"
    if is_success and PARTIAL_OUTPUT_FLAGS.get(command) not in arguments:
        required_fields = documented_fields - CONDITIONAL_FIELDS.get(command, set())
        assert required_fields - document.keys() == set(), f"missing from forge {command} --json"
