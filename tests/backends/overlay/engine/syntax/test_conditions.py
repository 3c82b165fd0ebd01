import pytest

from torchforge.backends.overlay.engine.syntax.conditions import iter_includes

HEADER = """#ifndef GUARD
#define GUARD
#if AT_MKL_ENABLED() && !defined(USE_ROCM) // comment
#include <a.h>
#elif VERSION >= 12000
#include "b.h"
#else
#include <c.h>
#endif
#endif
"""


@pytest.mark.parametrize(
    ("macros", "expected_name"), [({"AT_MKL_ENABLED": "1"}, "a.h"), ({"VERSION": "12040"}, "b.h"), ({}, "c.h")]
)
def test_macros_select_active_include(macros, expected_name):
    assert [include.name for include in iter_includes(HEADER, macros) if include.is_active] == [expected_name]
