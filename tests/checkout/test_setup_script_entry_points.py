"""Reading the entry points of a setup.py without running it."""

from hypothesis import given, settings
from hypothesis import strategies as st

from torchforge.checkout.setup_script import SetupScript

NAMES = st.text("abc._", min_size=1, max_size=4)
APPEND_TEMPLATES = st.sampled_from([".append({!r})", ".extend([{!r}])", " += [{!r}]"])


@settings(max_examples=40)
@given(st.lists(st.tuples(NAMES, NAMES, APPEND_TEMPLATES), max_size=5))
def test_parsed_entry_points_equal_those_of_the_executed_script(additions):
    lines = ["entry_points = {'first': ['x']}"]
    existing_groups = {"first"}
    for group, entry_point, append_template in additions:
        template = append_template if group in existing_groups else " = [{!r}]"
        lines.append(f"if True: entry_points[{group!r}]{template.format(entry_point)}")
        existing_groups.add(group)
    script = "\n".join(lines)
    namespace = {}
    exec(script, namespace)
    expected = {group: tuple(dict.fromkeys(entries)) for group, entries in namespace["entry_points"].items()}
    assert SetupScript(script).get_entry_points() == expected
