import pytest

from torchforge.workflows.debugging.breakpoints import MacroCall, find_enclosing_macro

SOURCE = """\
TORCH_IMPL_FUNC(f)(int x) {  // AT_CHECK(
  AT_DISPATCH_ALL_TYPES(t, ")", [&] {
    TORCH_CHECK(x > 1'000, ')',
                /* ) */ x);
  });
  call(x,
       x);"""


@pytest.mark.parametrize("line_number", [3, 4, 5])
def test_line_in_macro_arguments_belongs_to_outermost_macro(line_number):
    assert find_enclosing_macro(SOURCE, line_number) == MacroCall("AT_DISPATCH_ALL_TYPES", 2)


@pytest.mark.parametrize("line_number", [1, 2, 6, 7, 8])
def test_other_lines_have_no_enclosing_macro(line_number):
    assert find_enclosing_macro(SOURCE, line_number) is None
