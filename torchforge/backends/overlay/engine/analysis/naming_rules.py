"""Finds the names through which a declaration can take effect.

This is the guard of the reachability rule. A function returns None for anything that may take effect without being
named, and for anything that it does not recognize.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from torchforge.backends.overlay.engine.analysis.declaration_head import (
    QUALIFIED_NAME,
    TYPE_DEFINITION,
    DeclarationHead,
)
from torchforge.backends.overlay.engine.analysis.tokens import is_identifier

# Range-for, structured bindings, coroutines, braced lists and comparisons look these up with no mention in the source.
IMPLICIT_NAMES = {
    *("begin", "end", "get", "tuple_size", "tuple_element", "initializer_list", "type_info", "source_location"),
    *("strong_ordering", "weak_ordering", "partial_ordering", "coroutine_traits", "coroutine_handle", "promise_type"),
    *("await_ready", "await_suspend", "await_resume", "await_transform", "get_return_object", "initial_suspend"),
    *("final_suspend", "return_void", "return_value", "yield_value", "unhandled_exception", "main"),
    "get_return_object_on_allocation_failure",
}
_IMPLICIT_MEMBER_NAMES = {"type", "value"}
EMITTING_ATTRIBUTES = {"used", "__used__", "constructor", "__constructor__", "destructor", "__destructor__"}
_ATTRIBUTE_MARKERS = {"__attribute__", "__attribute", "gnu", "__gnu__"}
VIRTUAL_SPECIFIERS = {"virtual", "override", "final"}
TYPE_KEYWORDS = {
    *("void", "bool", "char", "char8_t", "char16_t", "char32_t", "wchar_t", "short", "int", "long", "float"),
    *("double", "signed", "unsigned", "auto", "__int128"),
}
QUALIFIERS = {"const", "volatile", "struct", "class", "union", "enum", "typename", "__restrict", "__restrict__"}
_INLINE_SPECIFIERS = {"inline", "__inline", "__inline__", "constexpr", "consteval"}
_SPECIFIERS = {*_INLINE_SPECIFIERS, *QUALIFIERS, "static", "extern", "friend", "explicit", "mutable", "thread_local"}
_EXPRESSION_KEYWORDS = {"decltype", "__decltype", "typeof", "__typeof", "__typeof__", "requires", "explicit"}

_TEMPLATE = r"(?:template <> )*"
_FORWARD_DECLARATION = re.compile(rf"{_TEMPLATE}(?:class|struct|union|enum(?: class| struct)?) {QUALIFIED_NAME}")
_ALIAS = re.compile(rf"{_TEMPLATE}(?:using|concept) (?P<name>[\w$]+) = .*")
_TYPEDEF = re.compile(r"typedef [^,({]* (?P<name>[\w$]+)")
_USING_DECLARATION = re.compile(r"using (?!namespace |enum )[^,]*:: (?P<name>[\w$]+)")
_VARIABLE = re.compile(rf"(?P<specifiers>[^,=({{]*? ){QUALIFIED_NAME}(?: \[\])*(?P<initializer> = [^,]*| \{{\}})?")
_NUMERIC_CONSTANT = re.compile(
    r"(?:static )?const (?:(?:unsigned|int|long|double|float|size_t|u?int\d+_t) )+\w+ = \d\S*"
)
_FUNCTION_NAME = re.compile(r"(?:^| )(?P<qualifier>(?:[\w$]+ (?:<> )?:: )*)(?P<tilde>~ )?(?P<name>[\w$]+)(?: <>)?$")


class DeclarationSyntax(NamedTuple):
    tokens: list[str]
    closing_indexes: dict[int, int]
    start: int
    head: DeclarationHead
    class_name: str | None
    """The name of the enclosing class, which is empty for an unnamed class and None at namespace scope."""
    is_in_unnamed_namespace: bool


def format_instantiation_name(class_name: str) -> str:
    """Return the pseudo-identifier for `template class CLASS_NAME<...>;`, which emits members without naming them."""
    return f"{class_name}!"


def find_names(syntax: DeclarationSyntax) -> set[str] | None:
    """Return the names of which code has to mention one in order to depend on the declaration, or None."""
    parameters_position = find_parameter_list(syntax)
    if parameters_position is None:
        names = _find_object_or_type_names(syntax)
    else:
        names = _find_function_names(syntax, parameters_position)
    if names is None or not IMPLICIT_NAMES.isdisjoint(names):
        return None
    if syntax.class_name is not None and not _IMPLICIT_MEMBER_NAMES.isdisjoint(names):
        return None
    return names


def is_always_emitted(syntax: DeclarationSyntax) -> bool:
    """Return whether the declaration produces code or data in every includer, even if it is a member of a class."""
    head = syntax.head
    body_start = head.indexes[-1] if head.parts[-1:] == ["{}"] else head.end
    tokens = set(syntax.tokens[syntax.start : body_start])
    if not (tokens.isdisjoint(_ATTRIBUTE_MARKERS) or tokens.isdisjoint(EMITTING_ATTRIBUTES)):
        return True
    is_inline_variable = "inline" in head.parts and find_parameter_list(syntax) is None
    return is_inline_variable and "constexpr" not in head.parts


def find_parameter_list(syntax: DeclarationSyntax) -> int | None:
    """Return the position of a function's parameter list among the head's parts, or None if it is no function."""
    parts = syntax.head.parts
    for position, part in enumerate(parts):
        if part in ("=", "{}", ":", "typedef", "using", "static_assert"):
            return None
        if part != "()" or (position and parts[position - 1] in _EXPRESSION_KEYWORDS):
            continue
        # In `T (*pointer)(int)` and `T (&array)[2]`, the first parentheses contain the name.
        first_token = syntax.tokens[syntax.head.indexes[position] + 1]
        if first_token in ("*", "&", "&&") or parts[position + 1 : position + 2] in (["()"], ["[]"]):
            return None
        return position
    return None


def split_parameters(syntax: DeclarationSyntax, position: int) -> list[list[int]]:
    """Return the indexes of the top-level tokens of each parameter, without its default argument."""
    opening_index = syntax.head.indexes[position]
    parameters: list[list[int]] = [[]]
    angle_depth = 0
    is_in_default = False
    index = opening_index + 1
    while index < syntax.closing_indexes[opening_index]:
        token = syntax.tokens[index]
        if token == "<":
            angle_depth += 1
        elif token in (">", ">>"):
            angle_depth -= len(token)
        if token == "," and angle_depth == 0:
            parameters.append([])
            is_in_default = False
        elif token == "=" and angle_depth == 0:
            is_in_default = True
        elif angle_depth == 0 and not is_in_default:
            parameters[-1].append(index)
        index = syntax.closing_indexes.get(index, index) + 1
    return parameters


def _find_function_names(syntax: DeclarationSyntax, position: int) -> set[str] | None:
    parts = syntax.head.parts
    prefix = " ".join(parts[:position])
    match = _FUNCTION_NAME.search(prefix)
    if not match or match["name"] in TYPE_KEYWORDS or not VIRTUAL_SPECIFIERS.isdisjoint(parts):
        return None
    has_body = parts[-1] == "{}"
    if "," in parts and not has_body:
        return None
    if syntax.class_name is None and not _is_emitted_only_on_use(syntax, position, has_body):
        return None
    qualifiers = re.findall(r"[\w$]+", match["qualifier"])
    instantiations = set(map(format_instantiation_name, qualifiers))
    has_return_type = not (_SPECIFIERS | {"template", "<>", "()"}).issuperset(prefix[: match.start()].split())
    if has_return_type and match["name"] != "operator" and match["name"] not in IMPLICIT_NAMES:
        return {match["name"], *instantiations}
    # A constructor, a destructor, an operator or a function such as `begin` is used through its class.
    if qualifiers and syntax.class_name is None:
        return {qualifiers[-1], *instantiations}
    return None


def _is_emitted_only_on_use(syntax: DeclarationSyntax, position: int, has_body: bool) -> bool:
    """Return whether a declaration at namespace scope that looks like a function produces nothing unless it is used."""
    parts = syntax.head.parts
    if parts[0] == "template" or parts[:2] == ["extern", "template"]:
        if parts[1] != "<>":
            return False
        is_explicit_specialization = syntax.tokens[syntax.head.indexes[1] + 1] == ">"
        if not is_explicit_specialization:
            return True
    is_internal = syntax.is_in_unnamed_namespace or "static" in parts
    if has_body or "=" in parts or "constexpr" in parts:
        return is_internal or not _INLINE_SPECIFIERS.isdisjoint(parts) or parts[-1] == "delete"
    parameters = [[syntax.tokens[index] for index in indexes] for indexes in split_parameters(syntax, position)]
    if parameters == [[]] or any(map(_is_parameter_declaration, parameters)):
        return True
    # `T name(a);` can also define a variable. If it had external linkage, two includers could not be linked together.
    has_literal = any(token[-1] in "\"'" or token[0].isdigit() for parameter in parameters for token in parameter)
    specifiers = _SPECIFIERS.intersection(parts[:position])
    if parts[position - 2] in ("*", "&"):
        specifiers.discard("const")
    return not (has_literal or is_internal or specifiers)


def _is_parameter_declaration(tokens: list[str]) -> bool:
    """Return whether the top-level `tokens` of a parameter cannot be an expression."""
    if not tokens or not {"new", "sizeof", "not", "and", "or", "(", "{"}.isdisjoint(tokens):
        return False
    if tokens[-1] in ("*", "&", "&&") or not (TYPE_KEYWORDS | QUALIFIERS).isdisjoint(tokens):
        return True
    return any(is_identifier(first) and is_identifier(second) for first, second in zip(tokens, tokens[1:]))


def _find_object_or_type_names(syntax: DeclarationSyntax) -> set[str] | None:
    text = syntax.head.text
    match = TYPE_DEFINITION.fullmatch(text)
    if match:
        if not match["key"].startswith("enum") or match["specifiers"]:
            return None
        return _find_enum_names(syntax, match["name"], is_scoped=match["key"] != "enum")
    match = _FORWARD_DECLARATION.fullmatch(text) or _ALIAS.fullmatch(text) or _TYPEDEF.fullmatch(text)
    if not match and syntax.class_name is None:
        match = _USING_DECLARATION.fullmatch(text)
    if not match:
        match = _match_passive_variable(syntax)
    if not match or match["name"] == "operator" or match["name"] in TYPE_KEYWORDS:
        return None
    return {match["name"]}


def _match_passive_variable(syntax: DeclarationSyntax) -> re.Match[str] | None:
    """Match a variable that has no dynamic initializer and is no part of an object."""
    match = _VARIABLE.fullmatch(syntax.head.text)
    if not match:
        return None
    specifiers = match["specifiers"].split()
    if "template" in specifiers and "<>" not in specifiers[:2]:
        return None
    if syntax.class_name is not None:
        is_passive = "static" in specifiers
    elif _NUMERIC_CONSTANT.fullmatch(syntax.head.text):
        is_passive = True
    else:
        is_passive = "constexpr" in specifiers or ("extern" in specifiers and not match["initializer"])
    return match if is_passive else None


def _find_enum_names(syntax: DeclarationSyntax, name: str | None, is_scoped: bool) -> set[str]:
    names = {name} if name else set()
    if not is_scoped:
        tokens = syntax.tokens
        opening_index = syntax.head.indexes[-1]
        for index in range(opening_index + 1, syntax.closing_indexes[opening_index]):
            if tokens[index - 1] in ("{", ",") and is_identifier(tokens[index]):
                names.add(tokens[index])
    return names
