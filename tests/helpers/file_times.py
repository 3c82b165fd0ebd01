"""Detects writes to a directory tree."""


def read_modification_times(root):
    """Return the modification time of each file under `root`, except forge's lock file."""
    return {path: path.lstat().st_mtime_ns for path in root.rglob("*") if not path.is_dir() and path.name != "lock"}
