"""Stores the per-file flags of `--optimize`, `--debug-info` and `--dtypes` in the preset, as CMake lists."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torchforge.common.errors import UsageError, suggest_closest

# Lists of source paths.
OPTIMIZE_VARIABLE = "FORGE_OPTIMIZE"
DEBUG_INFO_VARIABLE = "FORGE_DEBUG_INFO"
DEVICE_DEBUG_VARIABLE = "FORGE_DEVICE_DEBUG"
# A list of `path=Type,Type` items. A narrowed kernel is compiled for only those scalar types.
NARROW_VARIABLE = "FORGE_NARROW"

# The names that `--dtypes` accepts for each ATen scalar type, in addition to the type's own name in lower case.
_ALIASES_BY_SCALAR_TYPE = {
    "Bool": (),
    "Byte": ("uint8",),
    "Char": ("int8",),
    "Short": ("int16",),
    "Int": ("int32",),
    "Long": ("int64",),
    "UInt16": (),
    "UInt32": (),
    "UInt64": (),
    "Half": ("float16", "fp16"),
    "BFloat16": ("bf16",),
    "Float": ("float32", "fp32"),
    "Double": ("float64", "fp64"),
    "ComplexHalf": ("chalf", "complex32"),
    "ComplexFloat": ("cfloat", "complex64"),
    "ComplexDouble": ("cdouble", "complex128"),
    "Float8_e4m3fn": (),
    "Float8_e5m2": (),
}


@dataclass(frozen=True)
class TuningChange:
    """A change to the tuning variables. Paths are relative to the checkout."""

    optimize: Sequence[str] = ()
    debug_info: Sequence[str] = ()
    kernels: Sequence[str] = ()
    """The sources that `dtypes` applies to."""
    dtypes: str | None = None
    """The value of `--dtypes`. `all` restores every type for `kernels`, or for all kernels if that is empty."""
    reset: bool = False
    """Whether to discard the current values first."""
    device_debug: Sequence[str] = ()

    def apply_to(self, variables: Mapping[str, str]) -> dict[str, str]:
        """Return the tuning variables that result from this change to the current `variables`."""
        if self.reset:
            variables = {}
        return {
            OPTIMIZE_VARIABLE: _extend_list_variable(variables, OPTIMIZE_VARIABLE, self.optimize),
            DEBUG_INFO_VARIABLE: _extend_list_variable(variables, DEBUG_INFO_VARIABLE, self.debug_info),
            DEVICE_DEBUG_VARIABLE: _extend_list_variable(variables, DEVICE_DEBUG_VARIABLE, self.device_debug),
            NARROW_VARIABLE: self._update_narrow_variable(variables),
        }

    def _update_narrow_variable(self, variables: Mapping[str, str]) -> str:
        types_by_kernel = get_narrowed_kernels(variables)
        if self.dtypes is not None:
            scalar_types = parse_dtypes(self.dtypes)
            if scalar_types and not self.kernels:
                raise UsageError(
                    "usage",
                    "--dtypes needs the kernels that it applies to.",
                    fix="Specify an operator, as in `forge build --op silu --dtypes float`, or source files.",
                )
            types_by_kernel |= dict.fromkeys(self.kernels or types_by_kernel, scalar_types)
        return ";".join(f"{path}={','.join(types)}" for path, types in sorted(types_by_kernel.items()) if types)


def parse_dtypes(text: str) -> list[str]:
    """Return the sorted ATen scalar types for `text`, a value of `--dtypes`. The list is empty for `all`."""
    types_by_name: dict[str, str] = {}
    for scalar_type, aliases in _ALIASES_BY_SCALAR_TYPE.items():
        types_by_name |= dict.fromkeys([scalar_type.lower(), *aliases], scalar_type)
    names = [name.removeprefix("torch.") for name in text.lower().replace(",", " ").split()]
    if names == ["all"]:
        return []
    for name in names or [text]:
        if name not in types_by_name:
            fix = suggest_closest(name, types_by_name) + "Pass --dtypes names such as float,half,int64, or `all`."
            raise UsageError("unknown-dtype", f"'{name}' is not a dtype.", fix=fix)
    return sorted({types_by_name[name] for name in names})


def get_list_variable(variables: Mapping[str, str], name: str) -> list[str]:
    """Return the non-empty items of the CMake list `name` in `variables`."""
    return [item for item in variables.get(name, "").split(";") if item]


def get_narrowed_kernels(variables: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the scalar types of each narrowed kernel in `variables`, by source path."""
    types_by_kernel = {}
    for item in get_list_variable(variables, NARROW_VARIABLE):
        path, _, scalar_types = item.rpartition("=")
        types_by_kernel[path] = scalar_types.split(",")
    return types_by_kernel


def _extend_list_variable(variables: Mapping[str, str], name: str, new_items: Iterable[str]) -> str:
    return ";".join(sorted({*get_list_variable(variables, name), *new_items}))
