"""Decides which sources the checkout's changes require the overlay to compile.

Every source that includes an edited header is compiled, unless a proof rule shows that its code cannot change. The
rules work on the compiler's own preprocessor output, so includes, conditions and macros need no special cases:

- `preprocessed` splits that output into the text of each file, and `preprocessor` runs the compiler and caches it.
- `declarations` splits one file's text into declarations, and `naming_rules` finds the names through which each one
  can be used. A declaration that can take effect without being named has none.
- `unit_diff` compares a translation unit before and after the edits, which gives the names that changed.
- `reachability` follows those names through the unit's other declarations to see whether they reach its source file.
- `header_impact` applies all of this to the includers.
- `prefilter` spares most includers of a central header the preprocessing, with the help of `identifier_index`.
"""
