"""The compiler commands of a CPU kernel in each variant, for `forge inspect`."""

from torchforge.backends.overlay.engine import torch_layout
from torchforge.backends.overlay.engine.build_context import BuildContext
from torchforge.backends.overlay.engine.config import OverlayConfig
from torchforge.backends.overlay.engine.driver import read_tree
from torchforge.tools.compile_commands import CompileCommand


def expand_cpu_variants(config: OverlayConfig, commands: list[CompileCommand]) -> list[CompileCommand]:
    """Return a command for each variant of the wheel if `commands` compile a CPU kernel, otherwise `commands`.

    The overlay's `compile_commands.json` lists a kernel in only one variant.
    """
    if not commands or not any(argument.startswith("-DCPU_CAPABILITY=") for argument in commands[0].arguments):
        return commands
    template = commands[0]
    compiler, *arguments = template.arguments
    variant_flags = {flag for flags in torch_layout.VARIANT_FLAGS.values() for flag in flags}
    common_arguments = [
        argument
        for argument in arguments
        if argument not in variant_flags and not argument.startswith("-DCPU_CAPABILITY")
    ]
    variant_commands = []
    for variant in BuildContext.from_tree(read_tree(config)).baseline.variants:
        flags = [f"-DCPU_CAPABILITY={variant}", f"-DCPU_CAPABILITY_{variant}", *torch_layout.VARIANT_FLAGS[variant]]
        variant_commands.append(template._replace(arguments=[compiler, *flags, *common_arguments]))
    return variant_commands
