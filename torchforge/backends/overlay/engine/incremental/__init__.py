"""Recompiles an edited source in part. It applies to Clang at -O0, where no function depends on another's code.

The first compile of a source is an ordinary one. Its text and its object are kept as the *reference*, and the source's
*preamble*, the directives before its first declaration, is precompiled in the background. A later compile:

1. compares the text with the reference's (`function_bodies`), and goes on only if nothing but function bodies differs;
2. selects the bodies that changed or moved to other lines, and those whose code depends on them (`stale_code`);
3. compiles the source over the preamble, with a *stub* in place of each other body;
4. replaces the stubs in that *partial object* with the reference's code (`splice`).

The partial object supplies the static initializers and each definition that it has, so variables and registrations
exist once. The result has the symbols of a whole compile, so the link stage does not distinguish the two.

Step 4 checks steps 1 and 2 against the compiler's line table. If a check fails, the whole source is compiled over the
preamble, and becomes the reference.

`steps` is the interface for the compile stage, and `compiler` is the process that ninja runs. `relocatable` and
`line_table` read and write the object files.
"""
