"""Local git repositories for the workflow tests, including a stub of PyTorch's upstream and its package index."""

import base64
import hashlib
import zipfile

from support import ExampleProject, run_command, write_file


class GitRepository(ExampleProject):
    def __init__(self, root, python=None):
        super().__init__(root, python)

    @classmethod
    def from_files(cls, root, files):
        """Create a repository in `root` whose first commit has the existing files and `files`, by path."""
        root.mkdir(parents=True, exist_ok=True)
        repository = cls(root)
        repository.run_git("init", "-q", "-b", "main")
        repository.commit_files(files)
        return repository

    @classmethod
    def from_clone(cls, source, root, *git_options, python=None):
        run_command("git", "clone", "-q", *git_options, source.root, root)
        return cls(root, python)

    def write_files(self, files):
        for path, text in files.items():
            write_file(self.root / path, text)

    def commit_files(self, files):
        """Write `files`, commit all changes, and return the new commit."""
        self.write_files(files)
        self.commit_all()
        return self.resolve_revision("HEAD")

    def resolve_revision(self, revision):
        return self.run_git("rev-parse", revision).strip()

    def create_nightly_commit(self, day):
        """Commit the tree of main to the branch `nightly`, as upstream's nightly job does, and return the commit."""
        parent_options = []
        if self.run_git("branch", "--list", "nightly"):
            parent_options = ["-p", "nightly"]
        subject = f"{day} nightly release ({self.resolve_revision('main')})"
        commit = self.run_git("commit-tree", *parent_options, "main^{tree}", "-m", subject).strip()
        self.run_git("update-ref", "refs/heads/nightly", commit)
        return commit


class LocalIndex:
    """A package index in `directory` that serves wheels of torch."""

    def __init__(self, directory):
        self.url = directory.as_uri()
        self._project_page = write_file(directory / "torch/index.html")

    @property
    def environment(self):
        """The variables that make pip, uv and forge use this index and no other."""
        return {
            "PIP_CONFIG_FILE": "/dev/null",
            "PIP_INDEX_URL": self.url,
            "PIP_EXTRA_INDEX_URL": "",
            "PIP_FIND_LINKS": "",
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "UV_NO_CONFIG": "1",
            "UV_DEFAULT_INDEX": self.url,
            "UV_OFFLINE": "1",
            "FORGE_NIGHTLY_INDEX": self.url,
        }

    def publish_wheel(self, version, commit, files=()):
        """Add a CPU wheel that was built from `commit`. `files` has its contents by path, apart from version.py."""
        dist_info = f"torch-{version}.dist-info"
        contents = dict(files) | {
            "torch/version.py": f"__version__ = '{version}'\ncuda = None\ngit_version = '{commit}'\n".encode(),
            f"{dist_info}/METADATA": f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n".encode(),
            f"{dist_info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
        }
        record_lines = [_format_record_line(path, data) for path, data in contents.items()]
        contents[f"{dist_info}/RECORD"] = "".join([*record_lines, f"{dist_info}/RECORD,,\n"])
        wheel_name = f"torch-{version}-py3-none-any.whl"
        with zipfile.ZipFile(self._project_page.with_name(wheel_name), "w") as wheel:
            for path, data in contents.items():
                wheel.writestr(path, data)
        with self._project_page.open("a") as page:
            page.write(f'<a href="{wheel_name.replace("+", "%2B")}">{wheel_name}</a>\n')


def find_site_packages(python):
    return next(python.parents[1].glob("lib/python*/site-packages"))


def read_torch_files(python):
    """Return the contents of the torch package that is installed in the environment of `python`, by wheel path."""
    site_packages = find_site_packages(python)
    files = [file for file in (site_packages / "torch").rglob("*") if file.is_file()]
    return {str(file.relative_to(site_packages)): file.read_bytes() for file in files}


def _format_record_line(path, data):
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
    return f"{path},sha256={digest},{len(data)}\n"
