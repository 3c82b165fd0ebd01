"""Run nvcc's stages separately, in parallel, and with a cache for each.

    preprocess ─> cudafe++ ─────────────────> host compiler ──┐
                              ┌─ launch stubs ─┘              ├─> object
    preprocess ─> cicc ───────┴─ PTX ─> ptxas ─> fatbinary ───┘
    (for each architecture)             (for each module)

`pipeline` is the entry point. `stage_plan` reads the commands from `nvcc --dryrun`, `stage_runner` runs them, and
`stage_cache` stores their outputs. `ptx` parses cicc's output and `partition` divides its kernels among modules, which
are assembled independently. `host_object` compiles the host code without the device code and adds that afterwards.
`host_prefix` precompiles its headers. `resource_limits` decides whether the kernels of a -dev build can be launched.
"""
