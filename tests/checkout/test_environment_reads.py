from hypothesis import given
from hypothesis import strategies as st

from torchforge.checkout.environment import find_environment_reads

NAMES = st.sets(st.from_regex(r"[A-Z][A-Za-z0-9_]{0,8}", fullmatch=True), max_size=4)


@given(NAMES, NAMES, NAMES, NAMES)
def test_finds_variables_read_directly_or_in_loop(direct_names, loop_names, commented_names, unrelated_names):
    lines = [f'if("$ENV{{{name}}}")' for name in direct_names]
    lines += [f"  # $ENV{{{name}}}" for name in commented_names]
    lines += ["set(forwarded", *loop_names, ")", "foreach(name IN LISTS forwarded)", "if(DEFINED ENV{${name}})"]
    lines += ["set(options", *unrelated_names, ")", "foreach(option IN LISTS options)", "message(${option})"]
    assert find_environment_reads("\n".join(lines)) == direct_names | loop_names
