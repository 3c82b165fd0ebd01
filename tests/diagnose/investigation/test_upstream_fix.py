"""The search of upstream's history, with real clones and real compiler errors."""

import json
import shlex

import pytest
from doctor_fixture import run_forge_in_process
from support import ExampleProject, create_pytorch_skeleton, run_command, write_file

from torchforge.diagnose.explain import explain_text

SOURCE = "c10/core/Device.cpp"
HEADER = "c10/core/Device.h"
PADDING = "".join(f"int padding{index};\n" for index in range(10))
FAILING_LINE = "int get_count() { return queryDeviceCount(); }\n"
BROKEN_TEXT = f'#include "Device.h"\n{PADDING}{FAILING_LINE}{PADDING.replace("padding", "other")}'
GUARDED_TEXT = BROKEN_TEXT.replace(FAILING_LINE, f"#ifdef USE_DEVICE\n{FAILING_LINE}#endif\n")
FIX_SUBJECT = "Fix the build with USE_DEVICE=0"


class Upstream(ExampleProject):
    def commit_files(self, message, files):
        for name, text in files.items():
            write_file(self.root / name, text)
        self.run_git("add", "-A")
        self.run_git("commit", "-q", "--allow-empty", "-m", message)
        return self.run_git("rev-parse", "--short=11", "HEAD").strip()

    def clone_at(self, revision, *options):
        clone = Upstream(self.root.with_name("clone"), self.python)
        self.run_git("clone", "-q", "--no-checkout", *options, self.root.as_uri(), clone.root)
        clone.run_git("checkout", "-q", "-b", "work", revision)
        return clone

    def compile_source(self):
        result = run_command("g++", "-fsyntax-only", self.root / SOURCE, check=False)
        return result.stderr

    def find_notes(self, log=None):
        findings = explain_text(log or self.compile_source(), self.root)
        assert findings[0].severity == "error"
        return {finding.kind: finding for finding in findings if finding.severity == "note"}


@pytest.fixture
def upstream(tmp_path):
    """A repository whose tag `broken` fails to compile `SOURCE`."""
    repository = Upstream(tmp_path / "upstream", None)
    create_pytorch_skeleton(repository.root)
    repository.run_git("init", "-q", "-b", "main")
    repository.run_git("config", "uploadpack.allowFilter", "true")
    repository.commit_files("Add devices", {SOURCE: BROKEN_TEXT, HEADER: "int get_count();\n"})
    repository.run_git("tag", "broken")
    return repository


def test_names_fix_with_command_that_applies_it(upstream, tmp_path):
    upstream.commit_files("Fix the build of the docs", {"README.md": "Text\n"})
    upstream.commit_files("Fix a build error in the last line", {SOURCE: BROKEN_TEXT + "int last;\n"})
    fix = upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT + "int last;\n"})
    clone = upstream.clone_at("broken")
    log = write_file(tmp_path / "build.log", clone.compile_source())

    result = run_forge_in_process("-C", clone.root, "explain", "--json", log)
    note = json.loads(result.stdout)["findings"][-1]
    assert (note["kind"], note["evidence"].splitlines()[0]) == ("upstream-fix", FIX_SUBJECT)
    assert f"probably fixed by {fix}" in note["cause"]
    clone.run_git(*shlex.split(note["fix"].split("`")[1])[1:])
    assert clone.compile_source() == ""


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ("Make device support optional", GUARDED_TEXT),
        ("Fix the Windows build", GUARDED_TEXT),
        ("Fix the build of another function", BROKEN_TEXT + "int last;\n"),
        ("Fix the build by reformatting", BROKEN_TEXT.replace(" ", "  ") + "\n" * 200),
    ],
    ids=["feature", "other-platform", "other-line", "refactoring"],
)
def test_weak_evidence_gives_no_claim(upstream, message, text):
    upstream.commit_files(message, {SOURCE: text})
    [note] = upstream.clone_at("broken").find_notes().values()
    assert note.kind == "upstream-fix-not-found"
    assert "git fetch origin main" in note.fix


def test_quoted_error_identifies_fix_in_another_file(upstream):
    base = upstream.commit_files("Use a library", {SOURCE: "#include <q.h>\n"})
    message = f"Export the include directory\n\n{SOURCE}:1:10: fatal error: q.h: No such file or directory"
    fix = upstream.commit_files(message, {"cmake/q.cmake": "include_directories(q)\n"})
    assert fix in upstream.clone_at(base).find_notes()["upstream-fix"].cause


def test_word_of_prose_is_not_a_search_term(upstream):
    upstream.commit_files("Fix the build with CMake 5", {"cmake/policy.cmake": "# CMake 5 needs this.\n"})
    log = "CMake Error at third_party/old/CMakeLists.txt:2 (message):\n  This CMake is unsupported.\n"
    assert upstream.clone_at("broken").find_notes(log) == {}


def test_reverted_fix_is_not_claimed(upstream):
    upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT})
    upstream.run_git("revert", "--no-edit", "HEAD")
    assert "upstream-fix" not in upstream.clone_at("broken").find_notes()


def test_fix_that_release_already_contains_is_not_claimed(upstream):
    fix = upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT})
    clone = upstream.clone_at("broken")
    clone.run_git("cherry-pick", "-x", fix)
    clone.run_git("tag", "v2.6.0")
    log = run_command("g++", "-fsyntax-only", "-DUSE_DEVICE", clone.root / SOURCE, check=False).stderr
    assert list(clone.find_notes(log)) == ["upstream-fix-not-found"]


@pytest.mark.parametrize("is_committed", [False, True])
@pytest.mark.parametrize("name", [SOURCE, HEADER])
def test_error_from_local_change_gives_no_note(upstream, name, is_committed):
    upstream.commit_files("Declare the query", {HEADER: "int queryDeviceCount();\n"})
    base = upstream.commit_files("Update", {})
    upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT})
    clone = upstream.clone_at(base)
    clone.replace_text(name, "queryDeviceCount", "queryDeviceCuont")
    if is_committed:
        clone.commit_all()
    log = clone.compile_source()
    assert clone.find_notes(log) == {}
    if name == SOURCE:
        # The log outlives the typo, but it quotes a line that the file no longer has.
        clone.run_git("reset", "-q", "--hard", base)
        assert clone.find_notes(log) == {}


@pytest.mark.parametrize("filter_spec", ["blob:none", "tree:0"])
@pytest.mark.parametrize("quotes_error", [False, True])
def test_partial_clone_uses_messages_and_fetches_nothing(upstream, filter_spec, quotes_error):
    body = "Device.cpp:12:26: error: 'queryDeviceCount' was not declared in this scope" if quotes_error else ""
    upstream.commit_files(f"{FIX_SUBJECT}\n\n{body}", {SOURCE: GUARDED_TEXT})
    clone = upstream.clone_at("broken", f"--filter={filter_spec}")
    object_counts = clone.run_git("count-objects", "-v")
    assert ("upstream-fix" in clone.find_notes()) == quotes_error
    assert clone.run_git("count-objects", "-v") == object_counts


def test_shallow_clone_is_searched_only_if_connected_to_upstream(upstream):
    upstream.run_git("branch", "old")
    upstream.commit_files("Update", {})
    upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT})
    clone = upstream.clone_at("origin/old", "--depth=1", "--no-single-branch")
    assert clone.find_notes() == {}
    clone.run_git("fetch", "-q", "--deepen=2")
    assert "upstream-fix" in clone.find_notes()


def test_merged_upstream_commits_are_not_local_changes(upstream):
    merged_commit = upstream.commit_files("Add a variable", {SOURCE: BROKEN_TEXT + "int last;\n"})
    upstream.commit_files(FIX_SUBJECT, {SOURCE: GUARDED_TEXT + "int last;\n"})
    clone = upstream.clone_at("broken")
    clone.commit_files("Add notes", {"notes.txt": "Text\n"})
    clone.run_git("merge", "--no-edit", merged_commit)
    assert "upstream-fix" in clone.find_notes()


@pytest.mark.slow
def test_failed_build_reports_fix(example):
    source = "tinytorch/csrc/Module.cpp"
    text = (example.root / source).read_text()
    repository = Upstream(example.root, example.python)
    repository.commit_files("Add a check", {source: f'#error "No device"\n{text}'})
    fix = repository.commit_files("Fix the build without a device", {source: text})
    clone = repository.clone_at(f"{fix}^")
    clone.run_forge("configure", "--preset", "cpu")
    assert f"probably fixed by {fix}" in clone.expect_failure("build")


def test_checkout_without_remote_gives_no_note(upstream):
    assert upstream.find_notes() == {}
