"""A real conda channel of tiny packages, served on loopback, and plans for machines that use it."""

import base64
import hashlib
import json
import os
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import create_fake_library, create_fake_toolkit, write_file

from torchforge.backends.planning import create_request, create_source_plan, read_plan_inputs
from torchforge.discovery.host import read_host
from torchforge.discovery.toolchains import CONDA_SUBDIRS
from torchforge.settings.layer import FLAGS_SOURCE, SettingsLayer

CHANNEL_PRESET = "cu125-sm90"
"""The preset whose toolchain a `FakeChannel` has."""
_SUBDIR = CONDA_SUBDIRS[read_host().processor]
_POLL_INTERVAL_SECONDS = 0.02


class FakeChannel:
    def __init__(self, directory):
        self.directory = directory
        self.archive_directory = directory / "conda-forge" / _SUBDIR
        self._records = {}
        write_file(directory / "conda-forge/noarch/repodata.json", '{"packages": {}}')
        self.add_package("cuda-version", "12.5")
        self.add_package("cuda-nvcc", "12.5.1", lambda root: create_fake_toolkit(root, "12.5.1"))
        self.add_cudnn("9.1.0")
        for name in ("cuda-cudart-dev", "cuda-cuobjdump", "cuda-nvdisasm", f"gxx_{_SUBDIR}", "ccache", "mold"):
            self.add_package(name, "12.5")

    def add_cudnn(self, version):
        self.add_package("cudnn", version, lambda root: create_fake_library(root, "cudnn", version, "12.5"))

    def add_package(self, name, version, populate=None):
        """Publish a package. `populate` is called with its root directory to add files."""
        root = self.directory / "staging" / f"{name}-{version}"
        write_file(root / f"share/{name}", version)
        if populate:
            populate(root)
        files = sorted(str(path.relative_to(root)) for path in root.rglob("*") if not path.is_dir())
        record = {"name": name, "version": version, "build": "0", "build_number": 0, "depends": [], "subdir": _SUBDIR}
        write_file(root / "info/index.json", json.dumps(record))
        write_file(root / "info/files", "\n".join(files))
        archive_path = write_file(self.archive_directory / f"{name}-{version}-0.tar.bz2")
        with tarfile.open(archive_path, "w:bz2") as archive:
            for path in root.iterdir():
                archive.add(path, path.name)
        content = archive_path.read_bytes()
        self._records[archive_path.name] = record | {
            "size": len(content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        write_file(self.archive_directory / "repodata.json", json.dumps({"packages": self._records}))

    @contextmanager
    def serve_packages(self, ssl_context=None):
        """Serve the channel on loopback, and yield its `channel_alias` URL, which includes a login and a token."""
        handler = partial(_AuthenticatingHandler, directory=self.directory)
        with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
            scheme = "http"
            if ssl_context:
                scheme = "https"
                server.socket = ssl_context.wrap_socket(server.socket, server_side=True)
            threading.Thread(target=server.serve_forever, args=[_POLL_INTERVAL_SECONDS], daemon=True).start()
            try:
                yield f"{scheme}://bob:dummy/pass%40word@127.0.0.1:{server.server_port}/t/dummy-token"
            finally:
                server.shutdown()


class _AuthenticatingHandler(SimpleHTTPRequestHandler):
    """Requires a login and a token, as a company's mirror would."""

    def send_head(self):
        login = base64.b64encode(b"bob:dummy/pass@word").decode()
        if self.headers["Authorization"] != f"Basic {login}" or not self.path.startswith("/t/dummy-token/"):
            return self.send_error(401)
        self.path = self.path.removeprefix("/t/dummy-token")
        return super().send_head()

    def log_message(self, *arguments):
        pass


def create_channel_plan(root, variables, preset=CHANNEL_PRESET, **defines):
    """Return the plan for the checkout `root`, with `variables` in the environment and `defines` as `-D` flags."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, str(value))
        request = create_request(root, SettingsLayer(FLAGS_SOURCE, preset=preset, variables=defines), os.environ)
        return create_source_plan(read_plan_inputs(root, request, os.environ))
