"""List the names that one file's preprocessed text declares at namespace scope, and those that it looks up.

The results are built-in types, so that they load quickly from the disk cache. A namespace is written as `::at::native`,
and the global one as "". Unnamed and inline namespaces are part of the enclosing one.
"""

from __future__ import annotations

import re

# The kinds of declaration.
CLASS = "class"
ALIAS = "alias"
USING_DECLARATION = "using-declaration"
FUNCTION = "function"
SPECIALIZATION = "specialization"
VARIABLE = "variable"

# The kinds of use.
CALL = "call"
"""An unqualified call with arguments, or an operator. It can find a function in the namespace of an argument."""
REFERENCE = "reference"
NON_FUNCTION_REFERENCE = "non-function reference"
"""A name before `::`, or one that the same top-level declaration also declares, as a variable or a member."""

_TOKEN = re.compile(
    r"""(?:u8|[uUL])?R"([^(\s]*)\([\s\S]*?\)\1"|(?:u8|[uUL])?(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
    r"""|\.?\d(?:[eEpP][-+]|[\w.'])*|[\w$]+|::|->\*?|\.\.\.|<=>|<<=?|&&|\|\||\+\+|--|[-+*/%^&|=!<>]=|\S"""
)
_PRAGMA = re.compile(r"^ *#(?:pragma)? *(.*)", re.M)
_STATEMENT_PRAGMA = re.compile(r"omp|(?:GCC +|no)?unroll|GCC +ivdep|clang +loop")
_CLOSING_BRACKETS = {"(": ")", "[": "]", "{": "}"}
_CLASS_KEYWORDS = frozenset(("class", "struct", "union", "enum"))
_PARENTHESIZED_SPECIFIERS = frozenset(("__attribute__", "__attribute", "alignas", "decltype", "__typeof__", "__typeof"))
_EXPRESSION_KEYWORDS = frozenset(
    ["return", "else", "do", "case", "new", "delete", "throw", "sizeof", "co_return", "co_yield", "and", "or", "not"]
)
_BUILT_IN_TYPES = frozenset(["void", "bool", "char", "short", "int", "long", "float", "double", "signed", "unsigned"])
_KEYWORDS = (
    _CLASS_KEYWORDS
    | _PARENTHESIZED_SPECIFIERS
    | _EXPRESSION_KEYWORDS
    | _BUILT_IN_TYPES
    | frozenset(
        (
            *("auto", "const", "constexpr", "constinit", "consteval", "extern", "inline", "static", "volatile"),
            *("typedef", "typename", "template", "using", "namespace", "operator", "if", "for", "while", "switch"),
            *("noexcept", "true", "false", "nullptr", "this", "public", "private", "protected", "virtual"),
            *("override", "final", "explicit", "friend", "static_assert", "static_cast", "requires", "concept"),
            *("thread_local",),
        )
    )
)
_OPERATORS = frozenset(
    (
        *("+", "-", "*", "/", "%", "^", "&", "|", "~", "!", "<", ">", "+=", "-=", "*=", "/=", "%=", "^="),
        *("&=", "|=", "<<", "<<=", "==", "!=", "<=", ">=", "<=>", "&&", "||", "++", "--", "->*"),
    )
)
# The compiler also rewrites a comparison with these operators. `>>` is two tokens, as in a template argument list.
_OPERATOR_NAMES = {"!=": "==", "<=>": "<", ">": "<", "<=": "<", ">=": "<"}


class NameScan:
    def __init__(self, text: str, *, has_uses: bool) -> None:
        """With `has_uses` false, only `declarations` is filled in, as a system header needs no more."""
        self.declarations: dict[str, set[tuple[str, str, tuple[str, ...]]]] = {}
        """By name: the namespace, the kind, and the identifiers in the parameters, arguments or aliased type."""
        self.uses: dict[str, set[tuple[str, str, str]]] = {}
        """By name: the enclosing namespace, the qualifier, such as `at::` or `::`, and the kind."""
        self.internal_uses: set[str] = set()
        """The names in declarations with internal linkage, to which the one-definition rule does not apply."""
        self.scopes: set[tuple[str, str]] = set()
        """The enclosing namespace and the qualifier of each use."""
        self.using_directives: set[tuple[str, str]] = set()
        """The enclosing namespace and the nominated namespace, as it is written."""
        self.has_dynamic_initializer = False
        self.has_pragma = False
        """Whether it has a pragma that affects the declarations after it, such as `pack`."""
        self.leaks_state = False
        """Whether such a pragma or an open brace is still in effect at its end."""
        self.macro_uses = ""
        """Each identifier, and again with `(` if that follows it, separated by spaces."""
        self._has_uses = has_uses
        self._tokens = [match[0] for match in _TOKEN.finditer(_PRAGMA.sub("", text))]
        self._scan_namespaces()
        if has_uses:
            self._scan_pragmas(text)
            calls = {f"{token}(" for token, following in zip(self._tokens, self._tokens[1:]) if following == "("}
            self.macro_uses = " ".join(use for use in calls.union(self._tokens) if use.rstrip("(").isidentifier())
        else:
            self.using_directives.clear()
            self.has_dynamic_initializer = False

    def get_fields(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _scan_pragmas(self, text: str) -> None:
        push_depth = 0
        for pragma in _PRAGMA.findall(text):
            if _STATEMENT_PRAGMA.match(pragma):
                continue
            self.has_pragma = True
            if "push" in pragma:
                push_depth += 1
            elif "pop" in pragma:
                push_depth -= 1
            elif not push_depth:
                self.leaks_state = True
        if push_depth:
            self.leaks_state = True

    def _scan_namespaces(self) -> None:
        tokens = self._tokens
        namespaces = [""]
        unnamed_depth = None
        index = 0
        while index < len(tokens):
            if tokens[index] == "}":
                if len(namespaces) == 1:
                    self.leaks_state = True
                else:
                    namespaces.pop()
                    if unnamed_depth == len(namespaces):
                        unnamed_depth = None
                index += 1
                continue
            head, end = self._read_head(index)
            has_body = tokens[end : end + 1] == ["{"]
            if has_body and "namespace" in head[:2]:
                if unnamed_depth is None and head[-1] == "namespace":
                    unnamed_depth = len(namespaces)
                names = [] if head[0] == "inline" else list(filter(_is_name, head))
                namespaces.append("::".join([namespaces[-1], *names]))
                end += 1
            elif has_body and len(head) == 2 and head[0] == "extern":
                namespaces.append(namespaces[-1])
                end += 1
            else:
                end = self._scan_declaration(namespaces[-1], head, index, end)
                if self._has_uses and (unnamed_depth is not None or _has_internal_linkage(head)):
                    self.internal_uses.update(_OPERATOR_NAMES.get(token, token) for token in tokens[index:end])
            index = end
        if len(namespaces) > 1:
            self.leaks_state = True

    def _read_head(self, start: int) -> tuple[list[str], int]:
        """Return the tokens up to the first `;` or `{` outside brackets, without attributes, and that token's index."""
        tokens = self._tokens
        head = []
        index = start
        while index < len(tokens) and tokens[index] not in (";", "{", "}"):
            token = tokens[index]
            end = index + 1
            if token in _PARENTHESIZED_SPECIFIERS:
                end = _skip_brackets(tokens, index + 1)
                if token == "decltype":
                    head.append("auto")
            elif token == "[" and tokens[end : end + 1] == ["["]:
                end = _skip_brackets(tokens, index)
            elif token == "template" and tokens[end : end + 1] == ["<"]:
                end = _skip_template_arguments(tokens, end)
                head.append(token)
            elif token != "__extension__":
                if token in ("(", "["):
                    end = _skip_brackets(tokens, index)
                head += tokens[index:end]
            index = end
        return head, index

    def _scan_declaration(self, namespace: str, head: list[str], start: int, head_end: int) -> int:
        """Record the declaration that starts at the index `start`, and return the index after it."""
        tokens = self._tokens
        name_index = _find_declarator(head)
        is_function = name_index is not None and _is_function(head, name_index)
        end = head_end
        while end < len(tokens) and tokens[end] not in (";", "}"):
            is_body = tokens[end] == "{"
            end = _skip_brackets(tokens, end)
            # In a constructor's initializer list, another initializer or the body follows the braces.
            if is_function and is_body and tokens[end : end + 1] not in ([","], ["{"]):
                break
        else:
            if tokens[end : end + 1] == [";"]:
                end += 1
        end = max(end, start + 1)

        declared_name = ""
        if head[:2] == ["using", "namespace"]:
            self.using_directives.add((namespace, "".join(head[2:])))
        elif is_function and name_index is not None:
            declared_name = self._declare_function(namespace, head, name_index)
        elif head and head[0] != "static_assert":
            self._declare_other(namespace, head, name_index, tokens[head_end:end])
        if self._has_uses:
            self._record_uses(namespace, tokens[start:end], declared_name)
        return end

    def _declare_function(self, namespace: str, head: list[str], name_index: int) -> str:
        """Record a function, and return its name."""
        name = _get_declared_name(head, name_index)
        # A qualified name defines, specializes or instantiates what has been declared before.
        if name_index and head[name_index - 1] in ("::", "~"):
            return name
        start = head.index("(", name_index)
        parameters = head[start : _skip_brackets(head, start)]
        if "=" in parameters:
            parameters = parameters[: parameters.index("=")]
            while parameters and parameters[-1] != ",":
                parameters.pop()
        self._declare(name, namespace, FUNCTION, parameters)
        return name

    def _declare_other(self, namespace: str, head: list[str], name_index: int | None, rest: list[str]) -> None:
        """Record a type, an alias or a variable. `rest` has the tokens from the first `{` or `;`."""
        keyword_index = next((index for index, token in enumerate(head[:3]) if token in _CLASS_KEYWORDS), None)
        is_variable = not {"using", "typedef", "namespace", "concept"}.intersection(head)
        kind = VARIABLE if is_variable else ALIAS
        if keyword_index is not None and "=" not in head:
            self._declare_class(namespace, head[keyword_index:], rest)
            if rest[:1] == ["{"]:
                names = list(filter(_is_name, rest[_skip_brackets(rest, 0) :]))
                for name in names:
                    self._declare(name, namespace, kind)
                self.has_dynamic_initializer |= is_variable and bool(names)
                return
            if len(list(filter(_is_name, head))) == 1 or ":" in head or "template" in head:
                return
        if name_index is None:
            return
        if head[0] == "using" and "=" not in head:
            self._declare(_get_declared_name(head, name_index), namespace, USING_DECLARATION, head[:name_index][-2:])
            return
        if head[name_index + 1 : name_index + 2] == ["<"]:
            self._declare(head[name_index], namespace, SPECIALIZATION, head[name_index + 1 :])
            return
        aliased_type = head[name_index + 1 :] if "using" in head[:2] else None
        self._declare(head[name_index], namespace, kind, aliased_type)
        for name in _list_further_declarators([*head[name_index + 1 :], *rest]):
            self._declare(name, namespace, kind)
        if is_variable and _may_be_dynamic(head[:name_index], [*head[name_index + 1 :], *rest]):
            self.has_dynamic_initializer = True

    def _declare_class(self, namespace: str, head: list[str], rest: list[str]) -> None:
        index = 2 if head[1:2] in (["class"], ["struct"]) else 1
        if head[0] == "enum" and index == 1:
            for previous, token in zip(rest, rest[1:]):
                if previous in ("{", ",") and _is_name(token):
                    self._declare(token, namespace, VARIABLE)
        while head[index : index + 1] == ["::"] or head[index + 1 : index + 2] == ["::"]:
            index += 1
        if index == len(head) or not _is_name(head[index]):
            return
        if head[index + 1 : index + 2] == ["<"]:
            arguments = head[index + 1 : _skip_template_arguments(head, index + 1)]
            qualifier = "".join(head[1:index]).strip(":")
            self._declare(head[index], f"{namespace}::{qualifier}".rstrip(":"), SPECIALIZATION, arguments)
        else:
            self._declare(head[index], namespace, CLASS)

    def _declare(self, name: str, namespace: str, kind: str, parameters: list[str] | None = None) -> None:
        identifiers = tuple(sorted(set(filter(_is_name, parameters or ()))))
        self.declarations.setdefault(name, set()).add((namespace, kind, identifiers))

    def _record_uses(self, namespace: str, tokens: list[str], declared_function: str) -> None:
        uses = set()
        local_variables = set()
        local_functions = set()
        is_declarator_pending = bool(declared_function)
        has_code = "{" in tokens or "=" in tokens or "decltype" in tokens or "static_assert" in tokens
        is_enumeration = tokens[0] == "enum" and "(" not in tokens
        padded = ["", "", "", *tokens, "", ""]
        for index in range(3, len(padded) - 2):
            token = padded[index]
            previous = padded[index - 1]
            if token in _OPERATORS:
                if previous == "operator" and is_declarator_pending:
                    is_declarator_pending = False
                elif has_code:
                    symbol = ">>" if token == previous == ">" else token
                    uses.add((_OPERATOR_NAMES.get(symbol, symbol), "", CALL))
                continue
            # After `)`, the token `->` can also introduce a return type.
            is_member = previous == "." or (previous == "->" and padded[index - 2] != ")")
            if not _is_name(token) or is_member or (is_enumeration and previous in ("{", ",") and "<" not in tokens):
                continue
            following = padded[index + 1]
            if token == declared_function and is_declarator_pending and following in ("(", "<"):
                is_declarator_pending = False
            elif previous == "->" and following == "(":
                continue
            elif following == "::":
                uses.add((token, _read_qualifier(padded, index), NON_FUNCTION_REFERENCE))
            elif previous == "::":
                uses.add((token, _read_qualifier(padded, index), REFERENCE))
            elif following in ("(", "{") and (_is_type_end(previous) or _is_return_type_end(padded, index - 1)):
                local_functions.add(token)
            elif following in ("(", "<"):
                uses.add((token, "", REFERENCE if padded[index + 2] == ")" else CALL))
            else:
                if _is_type_end(previous) or _is_declarator_prefix(previous, padded[index - 2]):
                    local_variables.add(token)
                uses.add((token, "", REFERENCE))
        for name, qualifier, kind in uses:
            self.scopes.add((namespace, qualifier))
            is_local = not qualifier and (name in local_functions or name in local_variables)
            self.uses.setdefault(name, set()).add((namespace, qualifier, NON_FUNCTION_REFERENCE if is_local else kind))


def _is_name(token: str) -> bool:
    return token.isidentifier() and token not in _KEYWORDS


def _has_internal_linkage(head: list[str]) -> bool:
    if "static" in head:
        return True
    if "inline" in head or "extern" in head or not {"const", "constexpr"}.intersection(head):
        return False
    name_index = _find_declarator(head)
    return name_index is not None and not _is_function(head, name_index)


def _is_type_end(token: str) -> bool:
    """Return whether a name that follows `token` is being declared."""
    return token in _BUILT_IN_TYPES or token == "auto" or _is_name(token)


def _is_declarator_prefix(token: str, previous: str) -> bool:
    """Return whether `token` can end a type, as in `const T&`. A unary operator cannot."""
    return token in ("*", "&", "&&", ">", "...") and (_is_type_end(previous) or previous in ("*", "&&", ">", "const"))


def _is_return_type_end(tokens: list[str], index: int) -> bool:
    """Return whether the token at `index` ends a type such as `const T&` or `Box<T>` at the start of a member."""
    if tokens[index] not in ("&", "&&", "*", ">"):
        return False
    angle_depth = 0
    while tokens[index] not in ("", ";", "{", "}", ":"):
        token = tokens[index]
        angle_depth += (token == ">") - (token == "<")
        is_type_token = token in ("::", "&", "&&", "*", "<", ">") or token.isidentifier()
        if token in _EXPRESSION_KEYWORDS or not (is_type_token or angle_depth > 0):
            return False
        index -= 1
    return angle_depth == 0 and tokens[index] != ":"


def _get_declared_name(head: list[str], name_index: int) -> str:
    """Return the identifier at `name_index`, or the symbol if the keyword `operator` is there."""
    if head[name_index] != "operator":
        return head[name_index]
    symbol = "".join(head[name_index + 1 :]).partition("(")[0]
    return _OPERATOR_NAMES.get(symbol, symbol)


def _read_qualifier(tokens: list[str], index: int) -> str:
    qualifier = ""
    while tokens[index - 1] == "::":
        previous = tokens[index - 2]
        if not _is_name(previous) and previous != ">":
            return f"::{qualifier}"
        qualifier = f"{previous}::{qualifier}"
        index -= 2
    return qualifier


def _skip_brackets(tokens: list[str], index: int) -> int:
    """Return the index after the token at `index`, or after the matching bracket if that token opens one."""
    if index >= len(tokens) or tokens[index] not in _CLOSING_BRACKETS:
        return index + 1
    opening = tokens[index]
    closing = _CLOSING_BRACKETS[opening]
    depth = 0
    for end in range(index, len(tokens)):
        if tokens[end] == opening:
            depth += 1
        elif tokens[end] == closing:
            depth -= 1
            if not depth:
                return end + 1
    return len(tokens)


def _skip_template_arguments(tokens: list[str], index: int) -> int:
    """Return the index after the `>` that matches the `<` at `index`, or of the `;` that shows there is none."""
    depth = 0
    while index < len(tokens) and tokens[index] != ";":
        if tokens[index] == "<":
            depth += 1
        elif tokens[index] == ">":
            depth -= 1
            if not depth:
                return index + 1
        index = _skip_brackets(tokens, index)
    return index


def _find_declarator(head: list[str]) -> int | None:
    """Return the index of the name that `head` declares, or of the keyword `operator`."""
    name_index = None
    index = 0
    while index < len(head) and head[index] not in ("=", "[", ",", ":"):
        token = head[index]
        if token == "operator":
            return index
        if token == "(" and name_index is not None and head[index - 1] not in _KEYWORDS:
            is_nested_declarator = head[index + 1] in ("*", "&") or head[index + 2 : index + 4] == [")", "("]
            if not is_nested_declarator:
                break
        if token == "<":
            index = _skip_template_arguments(head, index)
            continue
        if token == ")":
            break
        if _is_name(token):
            name_index = index
        index += 1
    return name_index


def _is_function(head: list[str], name_index: int) -> bool:
    """Return whether the declarator at `name_index` has parameters. `Type name(variable)` looks the same."""
    if "typedef" in head or head[0] in ("using", "static_assert"):
        return False
    index = name_index + 1
    if head[name_index] == "operator":
        return "(" in head[index:]
    if head[index : index + 1] == ["<"]:
        index = _skip_template_arguments(head, index)
    if head[name_index - 1] == "(":
        index += 1
    if head[index : index + 1] != ["("] or index + 1 == len(head):
        return False
    first_token = head[index + 1]
    return first_token.isidentifier() or first_token in (")", "::", "...", "[")


def _list_further_declarators(tokens: list[str]) -> list[str]:
    """Return the names after the first in a declaration such as `int a = 1, *b;`."""
    names = []
    index = 0
    follows_comma = False
    while index < len(tokens):
        token = tokens[index]
        if token == "<":
            index = _skip_template_arguments(tokens, index)
            continue
        if follows_comma and _is_name(token):
            names.append(token)
        follows_comma = token == "," or (follows_comma and token in ("*", "&"))
        index = _skip_brackets(tokens, index)
    return names


def _may_be_dynamic(specifiers: list[str], initializer: list[str]) -> bool:
    """Return whether a variable's initialization may run code at startup."""
    if "constexpr" in specifiers or "constinit" in specifiers:
        return False
    if "extern" in specifiers and "=" not in initializer and "{" not in initializer:
        return False
    is_scalar = "*" in specifiers or any(token in _BUILT_IN_TYPES or token.endswith("_t") for token in specifiers)
    return "<" in specifiers or not is_scalar or any(map(_is_name, initializer))
