"""Replace the CUDA kernel of `add` for the inputs that `cond` accepts."""


def register_to_dispatch(registry):
    for name in ("add", "add.out"):
        registry.register_op_override("aten", name, "CUDA", cond=lambda left, right: left is right, impl=_double)


def _double(left, right):
    return [2 * value for value in left]
