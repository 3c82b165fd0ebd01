from support import write_file

from torchforge.backends.overlay.engine.mirror import update_symlink_tree


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_updates_never_modify_symlink_targets(tmp_path):
    original = tmp_path / "original"
    mirror = tmp_path / "mirror"
    write_file(original / "sub/existing", "original")
    replacement = write_file(tmp_path / "replacement", "replacement")

    update_symlink_tree(mirror, original, {})
    assert list_names(mirror / "sub") == ["existing"]
    update_symlink_tree(mirror, original, {"sub/added": replacement})
    assert list_names(mirror / "sub") == ["added", "existing"]
    update_symlink_tree(mirror, original, {"sub/existing": replacement})
    assert list_names(mirror / "sub") == ["existing"]
    assert (mirror / "sub/existing").read_text() == "replacement"
    update_symlink_tree(mirror, None, {})
    assert [path.read_text() for path in (original / "sub").iterdir()] == ["original"]
