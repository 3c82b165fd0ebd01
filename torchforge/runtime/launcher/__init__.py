"""The compiler launcher, which adds caching, distributed compilation and precompiled headers to every compile.

`compile` runs ccache. On a cache miss ccache calls `on_miss`, which compiles on the farm (`farm`), with a precompiled
header (`pch`), in nvcc's separate stages (`cuda`) or with the unchanged command. The working directory is always the
build directory.

Start-up time is added to every compile, so whatever a cache hit does not need is imported inside a function.
"""
