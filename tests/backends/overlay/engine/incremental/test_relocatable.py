from support import run_command, write_file

from torchforge.backends.overlay.engine.incremental.relocatable import parse_object, render_object

PADDING_COUNT = 0xFFF0


def test_object_with_extended_section_numbering_links(tmp_path):
    source = write_file(tmp_path / "main.c", "int status = 7;\nint main(void) { return status; }\n")
    run_command("cc", "-c", source, "-o", tmp_path / "main.o")
    original = parse_object((tmp_path / "main.o").read_bytes())
    padding = next(section for section in original.sections.values() if section.name == b".bss")
    indexes = {old: new for new, old in enumerate(original.sections, PADDING_COUNT + 1)}
    symbols = [symbol._replace(section=indexes.get(symbol.section, symbol.section)) for symbol in original.symbols]
    content = render_object(original.file_header, [*[padding] * PADDING_COUNT, *original.sections.values()], symbols)
    assert parse_object(content).symbols == symbols
    (tmp_path / "large.o").write_bytes(content)
    run_command("cc", tmp_path / "large.o", "-o", tmp_path / "main")
    assert run_command(tmp_path / "main", check=False).returncode == 7
