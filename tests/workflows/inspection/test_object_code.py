from hypothesis import given, settings
from hypothesis import strategies as st

from torchforge.workflows.inspection.object_code import parse_ptxas_output

METRIC_NAMES = ("registers", "spill_stores", "spill_loads", "stack", "shared")
PROPERTIES_TEMPLATE = (
    "ptxas info    : Function properties for {symbol}\n"
    "    {stack} bytes stack frame, {spill_stores} bytes spill stores, {spill_loads} bytes spill loads\n"
)


@settings(max_examples=30)
@given(st.fixed_dictionaries(dict.fromkeys(METRIC_NAMES, st.integers(0, 999))), st.booleans())
def test_kernel_metrics_exclude_called_functions(metrics, is_callee_first):
    blocks = [
        PROPERTIES_TEMPLATE.format(symbol="_Z1k", **metrics),
        PROPERTIES_TEMPLATE.format(symbol="_Z1k2", stack=1000, spill_stores=1000, spill_loads=1000),
    ]
    if is_callee_first:
        blocks.reverse()
    usage = f"Used {metrics['registers']} registers"
    if metrics["shared"]:
        usage += f", {metrics['shared']} bytes smem"
    output = "ptxas info    : Compiling entry function '_Z1k' for 'sm_90'\n" + "".join(blocks)
    output += f"ptxas info    : {usage}, 8 bytes cmem[0]\n"
    assert parse_ptxas_output(output) == {"_Z1k": metrics}
