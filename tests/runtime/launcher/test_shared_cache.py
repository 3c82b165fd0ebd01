"""Compiles with a shared cache in a real directory, in Redis and in nginx."""

import re
import shutil
import signal
import stat
from typing import NamedTuple
from urllib.parse import quote

import pytest
from compiling import CACHE_HIT, WITHOUT_PCH, LauncherProject
from services import find_free_port, find_secret_leaks, start_nginx, start_redis
from support import ExampleProject, wait_until, write_file, write_script

from torchforge.settings.service_addresses import parse_remote_cache

pytestmark = pytest.mark.slow
PASSWORD = "hunter2$HOME|a@b/c%41 #"
ADD_KERNEL = "aten/src/ATen/native/cpu/AddKernel.cpp"
ADD_EXPRESSION = "_C.add([1], [2], False)"


class ObjectCounts(NamedTuple):
    total: int
    shared_hits: int


class CompileResult(NamedTuple):
    compile_mode: str
    warning_count: int


class UserAccount:
    """A user with a separate checkout, Python, compiler, library header, local cache and secret store."""

    def __init__(self, home, checkout_name):
        self.project = ExampleProject.from_example(home, name=checkout_name)
        self.outputs = []
        self._variables = {"CCACHE_DIR": home / "ccache", "XDG_CONFIG_HOME": home / "config"}
        self._prefix = home / "my tools"
        self.library_header = write_file(self._prefix / "include/offset.h", "#define OFFSET 10\n")
        for program in ("gcc", "g++"):
            script = f'exec {shutil.which(program)} -isystem "$(dirname "$0")/internal" "$@"'
            write_script(self._prefix / "bin" / program, script)
        write_file(self._prefix / "bin/internal/builtin.h")
        self.project.replace_text(ADD_KERNEL, "#include", "#include <offset.h>\n#include <builtin.h>\n#include")
        self.project.replace_text(ADD_KERNEL, "+ right[i]", "+ right[i] + OFFSET")

    def run_forge(self, *arguments, **variables):
        result = self.project.run_forge(*arguments, **self._variables, **variables)
        self.outputs.append(result.stdout + result.stderr)
        return result

    def configure_project(self, *arguments, **variables):
        toolchain = ["-D", f"CXX={self._prefix}/bin/g++", "-D", f'CXXFLAGS=-isystem "{self._prefix}/include"']
        self.run_forge("configure", "--preset", "cpu", *toolchain, *arguments, **variables)

    def build_project(self):
        summary = re.search(r"(\d+) objects?, \d+ from the cache \((\d+) shared\)", self.run_forge("build").stdout)
        return ObjectCounts(*map(int, summary.groups()))


@pytest.fixture(autouse=True)
def _isolated_secrets_and_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))


def find_cache_warnings(output):
    return re.findall(r"warning: .*\[remote-cache-[a-z]+\]", output)


def compile_as_user(home, address, *flags, password=""):
    """Run only the launcher, with a local cache in `home` and the shared cache at `address`, if that is not empty."""
    project = LauncherProject(home / "checkout", home / "ccache")
    if address:
        project.settings["FORGE_REMOTE_CACHE"] = address
        project.settings["FORGE_REMOTE_CACHE_SECRET"] = write_file(home / "secret", password)
    stderr = project.compile_source("int main() {}", *flags).stderr
    return CompileResult(project.compile_mode, len(find_cache_warnings(stderr)))


def assert_second_user_gets_hit(directory, location, password=""):
    address = parse_remote_cache(location, "test", directory)[0]
    assert compile_as_user(directory / "first", address, password=password) == (WITHOUT_PCH, 0)
    assert compile_as_user(directory / "second", address, password=password) == (CACHE_HIT, 0)


def test_read_only_user_reuses_objects_of_another_user(tmp_path):
    with start_redis(tmp_path / "server", PASSWORD) as server:
        writer = UserAccount(tmp_path / "ci", "tinytorch")
        url_with_password = f"redis://:{quote(PASSWORD, safe='')}@127.0.0.1:{server.port}"
        writer.configure_project("--remote-cache", url_with_password, "--json")
        assert writer.build_project().shared_hits == 0
        # The reader's hits must not depend on the writer's files.
        writer.library_header.unlink()

        reader = UserAccount(tmp_path / "someone else/deeper", "clone")
        settings = f"remote_cache = 'redis://127.0.0.1:{server.port}'\nremote_cache_read_only = true\n"
        write_file(reader.project.root / "forge.toml", settings)
        reader.configure_project(FORGE_REMOTE_CACHE_PASSWORD=PASSWORD)
        counts = reader.build_project()
        assert counts.shared_hits == counts.total > 3
        assert reader.project.evaluate_expression(ADD_EXPRESSION) == [13]

        # The reader uploads nothing, so the writer gets no hit after the same edit.
        for user in (reader, writer):
            write_file(user.library_header, "#define OFFSET 20\n")
            assert user.build_project().shared_hits == 0
        assert reader.project.evaluate_expression(ADD_EXPRESSION) == [23]
        writer.run_forge("status", "--json")
        writer.run_forge("doctor", "--no-audit", "--report")

    for user in (writer, reader):
        assert find_cache_warnings("".join(user.outputs)) == []
        assert find_secret_leaks("hunter2", user.project, *user.outputs) == []
    assert [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("**/torchforge/secrets/*")] == [0o600, 0o600]


def test_directory_storage_is_shared_and_group_writable(tmp_path):
    storage = tmp_path / "team $cache 100%"
    assert_second_user_gets_hit(tmp_path, str(storage))
    assert storage.exists()
    assert all(path.stat().st_mode & 0o064 == 0o064 for path in storage.rglob("*"))


def test_redis_storage_is_shared(tmp_path):
    with start_redis(tmp_path / "server", "a:b") as server:
        assert_second_user_gets_hit(tmp_path, f"redis://127.0.0.1:{server.port}/3", "a:b")


def test_http_storage_is_shared(tmp_path):
    with start_nginx(tmp_path / "server", "ci", PASSWORD) as server:
        assert_second_user_gets_hit(tmp_path, f"http://ci:@127.0.0.1:{server.port}", PASSWORD)


def test_build_warns_once_when_server_hangs(example, tmp_path):
    with start_redis(tmp_path / "server") as server:
        example.run_forge("configure", "--preset", "cpu", "--remote-cache", f"redis://127.0.0.1:{server.port}")
        with example.start_forge("build", "-j", "1") as build:
            wait_until(lambda: list(example.root.glob("build/cpu/*/CMakeFiles/**/*.o")))
            server.send_signal(signal.SIGSTOP)
            output = build.communicate()[0]
    assert build.returncode == 0, output
    assert len(find_cache_warnings(output)) == 1, output
    assert example.evaluate_expression(ADD_EXPRESSION) == [3]
    statistics = (example.root / "build/cpu/forge/ccache.log").read_text()
    assert len(re.findall("remote_storage_(?:error|timeout)", statistics)) == 1


@pytest.mark.parametrize("scheme", ["http", "redis", "file"])
def test_unavailable_storage_causes_one_warning(tmp_path, scheme):
    address = f"{scheme}://127.0.0.1:{find_free_port()}"
    if scheme == "file":
        address = (tmp_path / "not mounted/cache").as_uri()
    assert compile_as_user(tmp_path, address, "-DCOMPILE_NUMBER=1") == (WITHOUT_PCH, 1)
    assert compile_as_user(tmp_path, address, "-DCOMPILE_NUMBER=2") == (WITHOUT_PCH, 0)
    assert not (tmp_path / "not mounted").exists()


def test_unreadable_password_file_does_not_fail_compile(tmp_path):
    project = LauncherProject(tmp_path / "checkout", tmp_path / "ccache")
    # A directory is unreadable even for root.
    project.settings |= {"FORGE_REMOTE_CACHE": (tmp_path / "team").as_uri(), "FORGE_REMOTE_CACHE_SECRET": tmp_path}
    assert project.run_program("int main() { return 3; }") == (3, WITHOUT_PCH)


@pytest.mark.parametrize("scheme", ["redis", "http"])
def test_configure_rejects_wrong_or_missing_password_without_storing_it(example, scheme, tmp_path):
    if scheme == "redis":
        server = start_redis(tmp_path / "server", PASSWORD)
    else:
        server = start_nginx(tmp_path / "server", "ci", PASSWORD)
    with server:
        for credentials in ("ci:mistyped@", ""):
            url = f"{scheme}://{credentials}127.0.0.1:{server.port}"
            stderr = example.expect_failure("configure", "--remote-cache", url)
            assert "remote-cache-refused" in stderr
            assert "mistyped" not in stderr
    assert not (tmp_path / "config/torchforge/secrets").exists()


@pytest.mark.parametrize(("flag", "is_uploaded"), [("-march=native", False), ("-g0", True)])
def test_local_hit_is_uploaded_unless_host_specific(tmp_path, flag, is_uploaded):
    storage = tmp_path / "team"
    assert compile_as_user(tmp_path, "", flag).compile_mode == WITHOUT_PCH
    assert compile_as_user(tmp_path, storage.as_uri(), flag).compile_mode == CACHE_HIT
    assert storage.exists() == is_uploaded
