"""The kernels that a -dev preset omits from a source build. The plan gets a note for each omission."""

from dataclasses import replace

from torchforge.common.errors import Finding
from torchforge.resolve.dev_compiler import select_dev_compiler
from torchforge.resolve.plan import Plan
from torchforge.settings.layer import SettingValue

# Together they have over a hundred template instantiations, each of which takes minutes and gigabytes to compile.
_ATTENTION_TITLES = {"USE_FLASH_ATTENTION": "FlashAttention", "USE_MEM_EFF_ATTENTION": "memory-efficient attention"}


def apply_dev_settings(plan: Plan) -> Plan:
    """Return `plan` with the options and the compiler of a -dev build, or unchanged if FORGE_DEV is off."""
    if not plan.settings.is_enabled("FORGE_DEV"):
        return plan
    findings = list(plan.findings)
    cpu_variants = list_omitted_cpu_variants(plan)
    if cpu_variants:
        findings.append(_create_cpu_variants_note(cpu_variants))
    attention_switches = _list_omitted_attention_switches(plan)
    if attention_switches:
        findings.append(_create_attention_note(attention_switches))
    options = dict(plan.settings.options)
    for switch in attention_switches:
        options[switch] = SettingValue("OFF", f"preset {plan.name}")
    settings = replace(plan.settings, options=options)
    return select_dev_compiler(replace(plan, settings=settings, findings=tuple(findings)))


def list_omitted_cpu_variants(plan: Plan) -> list[str]:
    """Return the instruction sets, such as `AVX512`, whose variants of the CPU kernels a -dev build omits."""
    host = plan.machine.host
    if host.processor != "x86_64" or "CXX_AVX512_FOUND" not in plan.checkout.cmake_identifiers:
        return []
    # Most kernels have no AVX-512 variant and run their AVX2 variant on an AVX-512 CPU too, so AVX2 is retained.
    variants = ["AVX512"]
    if not {"avx2", "fma"} <= host.cpu_flags:
        variants.append("AVX2")
    return [variant for variant in variants if not plan.settings.is_enabled(f"CXX_{variant}_FOUND")]


def _list_omitted_attention_switches(plan: Plan) -> list[str]:
    """Return the attention switches that the checkout has and the user has not set."""
    if plan.selection.toolkit is None:
        return []
    return [
        name
        for name in _ATTENTION_TITLES
        if name in plan.checkout.cmake_identifiers and name not in plan.settings.options
    ]


def _create_cpu_variants_note(variants: list[str]) -> Finding:
    return Finding(
        "dev-leaves-out",
        "note",
        f"-dev omits the {' and '.join(variants)} variants of the CPU kernels; the next lower variant runs.",
        fix=f"To build them, add `-D CXX_{variants[-1]}_FOUND=1`.",
    )


def _create_attention_note(switches: list[str]) -> Finding:
    titles = " and ".join(_ATTENTION_TITLES[switch] for switch in switches)
    flags = " ".join(f"-D {switch}=1" for switch in switches)
    return Finding(
        "dev-leaves-out",
        "note",
        f"-dev omits the CUDA kernels of {titles}.",
        "scaled_dot_product_attention uses another backend, and raises an error if one of these is required.",
        f"To build them, add `{flags}`.",
    )
