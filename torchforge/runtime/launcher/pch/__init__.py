"""Automatic precompiled headers (PCHs).

A source uses a PCH only if it includes all of the PCH's headers anyway, so an edit causes no additional recompiles,
and only if reading those headers first has no detectable effect. A PCH is created once several compiles have shared
its headers, so cached and small builds create none.

`selection` is the entry point of a compile, and `preparation` creates PCHs in advance. `source_scan` and `include_tree`
describe one source, `header_usage` selects the headers to precompile, `store` creates and finds PCHs, and two checks
decide whether a source can use one: `include_order` from the macros that `macro_scan` finds, and `declaration_order`
from the names that `name_scan` finds.
"""
