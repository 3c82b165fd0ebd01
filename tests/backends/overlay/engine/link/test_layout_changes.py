from types import SimpleNamespace

import pytest

from torchforge.backends.overlay.engine.link.layout_changes import find_layout_changes
from torchforge.backends.overlay.engine.syntax.outline import parse_outline

HEADER = """#pragma once
#define RANK 4
namespace at {
using Index = int;
constexpr int kSlotCount = 2;
enum class Mode { kFast, kExact };
struct TORCH_API Shape {
  virtual int get_rank() const;
  int get_size(int dim) const { return sizes[dim]; }
  Index sizes[RANK];
  int slots[kSlotCount];
  Mode mode = Mode::kFast;
#ifdef HAS_STRIDES
  int stride;
#endif
};
struct Tensor { Shape shape; };
Tensor* make_tensor();
int get_version(int offset);
}
"""
SHAPE_USERS = {"Shape", "Tensor", "make_tensor"}


def find_changes(directory, old, new):
    """Return the layout changes that replacing `old` with `new` in HEADER causes."""
    assert old in HEADER
    (directory / "Shape.h").touch()
    outlines = {True: parse_outline(HEADER), False: parse_outline(HEADER.replace(old, new))}
    tree = SimpleNamespace(generated_files={}, get_outline=lambda path, in_base=False: outlines[in_base])
    scope = SimpleNamespace(
        include_graph=SimpleNamespace(get_transitive_includers=lambda path: set()),
        identifier_index=SimpleNamespace(find_spelling_files=lambda word: {"Shape.h"}),
    )
    plan = SimpleNamespace(
        context=SimpleNamespace(tree=tree, wheel=SimpleNamespace(site_packages=directory)),
        analysis=SimpleNamespace(
            changed_headers=["Shape.h"], scope=scope, header_search=SimpleNamespace(get_shipped_path=str)
        ),
        affected_names=frozenset(),
    )
    return find_layout_changes(plan).values()


def find_affected_names(directory, old, new):
    return {name[-1] for change in find_changes(directory, old, new) for name in change.names}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [("RANK 4", "RANK 5", True), ("kFast, kExact", "kExact, kFast", True), ("int offset", "long offset", False)],
)
def test_only_types_and_constants_count_as_data(tmp_path, old, new, expected):
    assert [change.changes_data for change in find_changes(tmp_path, old, new)] == [expected]


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("  Index sizes", "  bool is_sparse;\n  Index sizes", SHAPE_USERS),
        ("  virtual int", "  virtual void reset();\n  virtual int", SHAPE_USERS),
        ("  virtual int", "  ~Shape();\n  virtual int", SHAPE_USERS),
        ("Shape {", "Shape : Base {", SHAPE_USERS),
        ("namespace at {", "#pragma pack(1)\nnamespace at {", SHAPE_USERS),
        ("RANK 4", "RANK 5", SHAPE_USERS),
        ("#define RANK", "#define HAS_STRIDES\n#define RANK", SHAPE_USERS),
        ("Index = int", "Index = long", {"Index", *SHAPE_USERS}),
        ("kSlotCount = 2", "kSlotCount = 3", {"kSlotCount", *SHAPE_USERS}),
        ("kFast, kExact", "kExact, kFast", {"Mode", *SHAPE_USERS}),
        ("int get_version", "double get_version", {"get_version"}),
    ],
)
def test_interface_change_affects_its_dependents(tmp_path, old, new, expected):
    assert find_affected_names(tmp_path, old, new) == expected


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("sizes[dim]", "sizes[dim % RANK]"),
        ("  Index sizes", "  static int count;\n  using Size = int;\n  void reset();\n private:\n  Index sizes"),
        ("kFast, kExact", "kFast, kExact, kSafe"),
        ("= Mode::kFast", "= Mode::kExact"),
        ("int offset", "int increment"),
        ("struct Tensor", "struct Stride { int value; };\nstruct Tensor"),
    ],
)
def test_compatible_edit_affects_nothing(tmp_path, old, new):
    assert find_affected_names(tmp_path, old, new) == set()
