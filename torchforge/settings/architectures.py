"""GPU architectures, and a parser for the notations in which users list them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from torchforge.common.errors import ForgeError, suggest_closest
from torchforge.common.versions import Version, format_version

_PROBE_KEYWORDS = frozenset({"auto", "native"})
_GROUP_KEYWORDS = frozenset({"common", "all"})
_PTX_SUFFIX = "+ptx"
_NAME_TOKEN = re.compile(r"[a-z]+(?:\+[a-z]+)*")
_NUMERIC_TOKEN = re.compile(
    r"(?P<prefix>sm|compute)?[_-]?(?P<major>[3-9]|[12][0-9])\.?(?P<minor>[0-9])(?P<suffix>[af]?)"
    r"(?:\((?P<virtual>[0-9]{1,2}\.[0-9])\))?"
)
# Quotes, brackets, backslashes and byte-order marks, which a pasted list often contains.
_IGNORED_CHARACTERS = "\"'`\u2018\u2019\u201c\u201d\u201e\u00ab\u00bb[]\\\ufeff"


@dataclass(frozen=True, order=True)
class Architecture:
    capability: Version
    suffix: str = ""
    ptx: bool = False
    virtual_architecture: str = ""
    """The `8.0` in PyTorch's `8.6(8.0)` notation."""

    def __str__(self) -> str:
        text = format_version(self.capability) + self.suffix
        if self.virtual_architecture:
            text += f"({self.virtual_architecture})"
        if self.ptx:
            text += "+PTX"
        return text

    @property
    def code(self) -> str:
        """nvcc's notation without the `sm_` prefix, such as `90a`."""
        return f"{self.capability[0]}{self.capability[1]}{self.suffix}"


@dataclass(frozen=True)
class ArchitectureList:
    origin: str
    entries: tuple[Architecture, ...] = ()
    group: str = ""
    """`all` or `common`. Its members depend on the toolkit."""
    group_capabilities: tuple[Version, ...] = ()
    """The compute capabilities that `group` is limited to; empty for no limit."""
    names: tuple[str, ...] = ()
    """Tokens such as `hopper+ptx`. The checkout defines them, and `expand_names` converts them to entries."""


def parse_architectures(text: str, origin: str) -> ArchitectureList | None:
    """Parse the list `text`. Return None if it is empty, `auto` or `native`, all of which select the visible GPUs."""
    tokens = _split_tokens(text)
    if not tokens:
        return None
    if len(tokens) == 1 and tokens[0] in _PROBE_KEYWORDS:
        return None
    if len(tokens) == 1 and tokens[0] in _GROUP_KEYWORDS:
        return ArchitectureList(origin, group=tokens[0])
    entries = []
    names = []
    for token in tokens:
        match = _NUMERIC_TOKEN.fullmatch(token.removesuffix(_PTX_SUFFIX))
        if match:
            entry = Architecture(
                capability=(int(match["major"]), int(match["minor"])),
                suffix=match["suffix"],
                ptx=token.endswith(_PTX_SUFFIX) or match["prefix"] == "compute",
                virtual_architecture=match["virtual"] or "",
            )
            entries.append(entry)
        elif _NAME_TOKEN.fullmatch(token):
            names.append(token)
        else:
            raise _create_token_error(token, origin, f"{origin}: {text}")
    return ArchitectureList(origin, deduplicate_architectures(entries), names=tuple(names))


def expand_names(architectures: ArchitectureList, definitions: Mapping[str, tuple[Version, ...]]) -> ArchitectureList:
    """Return `architectures` with its names and its group resolved by `definitions`, which has lower-case keys."""
    entries = list(architectures.entries)
    valid_names = sorted(definitions.keys() - _PROBE_KEYWORDS - _GROUP_KEYWORDS)
    for token in architectures.names:
        name = token.removesuffix(_PTX_SUFFIX)
        if name not in valid_names:
            evidence = f"The names that this PyTorch has: {', '.join(valid_names)}."
            raise _create_token_error(token, architectures.origin, evidence, suggest_closest(name, valid_names))
        entries += [Architecture(capability, ptx=token.endswith(_PTX_SUFFIX)) for capability in definitions[name]]
    return replace(
        architectures,
        entries=deduplicate_architectures(entries),
        names=(),
        group_capabilities=definitions.get(architectures.group, ()),
    )


def deduplicate_architectures(entries: Iterable[Architecture]) -> tuple[Architecture, ...]:
    """Return the distinct `entries`, sorted. An architecture that occurs both with and without PTX keeps the PTX."""
    distinct_entries: dict[Architecture, Architecture] = {}
    for entry in entries:
        key = replace(entry, ptx=False)
        if entry.ptx or key not in distinct_entries:
            distinct_entries[key] = entry
    return tuple(sorted(distinct_entries.values()))


def format_architectures(entries: Iterable[Architecture]) -> str:
    """Return `entries` as a value of TORCH_CUDA_ARCH_LIST."""
    return ";".join(map(str, entries))


def _split_tokens(text: str) -> list[str]:
    text = text.translate({ord(character): " " for character in _IGNORED_CHARACTERS}).lower()
    text = re.sub(r"\s*\+\s*", "+", text)
    return re.findall(r"[^\s,;]+", text)


def _create_token_error(token: str, origin: str, evidence: str, suggestion: str = "") -> ForgeError:
    return ForgeError(
        "bad-architecture",
        f"'{token}' in {origin} is not a GPU architecture.",
        evidence=evidence,
        fix=f"{suggestion}Write entries such as 8.6, 9.0a, sm_90, 8.6+PTX or Hopper.",
    )
