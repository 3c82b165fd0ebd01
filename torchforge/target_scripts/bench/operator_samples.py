"""Provide the inputs for `forge bench --op` from PyTorch's OpInfo database, and compare the builds' results.

Importing the database takes longer than a round of timing, so one worker saves the samples for all the others.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib
import io
import itertools
import operator
import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

torch: Any = importlib.import_module("torch")
pytree: Any = importlib.import_module("torch.utils._pytree")

_TIMED_SAMPLES_FILE = "cases.pt"
_EXPECTED_RESULTS_FILE = "results.pt"
_DEFAULT_DTYPES = ("float32", "bfloat16", "float64", "int64")
_MAX_SAMPLES_PER_DTYPE = 200
# Most samples have a few elements, and would time the dispatcher instead of the kernel. Tiling makes larger ones.
_MEDIUM_ELEMENT_COUNT = 2**12
_LARGE_ELEMENT_COUNT = 2**18
_MAX_RESULT_ELEMENT_COUNT = 2**22
_TILING_FACTOR = 4
_MAX_CALL_SECONDS = 0.02
_MAX_SHAPES_SHOWN = 3
_MAX_MISMATCH_LENGTH = 200

# A sample is a plain `(args, kwargs)` tuple, so that every version of pytree can traverse and rebuild it.
Sample = tuple[tuple[Any, ...], dict[str, Any]]


class NoSamplesError(Exception):
    pass


class _TimedCase(NamedTuple):
    dtype_name: str
    sample: Sample


class _ExpectedResult(NamedTuple):
    dtype_name: str
    sample: Sample
    result: Any


def select_samples(directory: str, name: str, dtypes: list[str], device: str) -> dict[str, Any]:
    """Save samples of the operator `name`, with this build's results, in `directory`.

    Return the operator's full `name` and the dtype and shapes of its timed `cases`, or else a `problem`.
    """
    warnings.simplefilter("ignore")
    try:
        if device != "cpu" and not torch.cuda.is_available():
            raise NoSamplesError(f"torch detects no GPU, so nothing can run on the device {device}.")
        op_info = _find_op_info(name)
        cases, expected_results = _collect_samples(op_info, _select_dtypes(op_info, dtypes, device), device)
    except NoSamplesError as error:
        return {"problem": str(error)}
    _save_with_operator(op_info, [case.sample for case in cases], os.path.join(directory, _TIMED_SAMPLES_FILE))
    reproducible_results = _select_reproducible_results(op_info, expected_results)
    _save_with_operator(op_info, reproducible_results, os.path.join(directory, _EXPECTED_RESULTS_FILE))
    return {"name": op_info.name, "cases": [[case.dtype_name, _format_shapes(case.sample)] for case in cases]}


def compare_results(directory: str) -> dict[str, Any]:
    """Compare this build's results with those saved in `directory`, and return the `agreement` of `--json`."""
    warnings.simplefilter("ignore")
    function, expected_results = _load_with_operator(os.path.join(directory, _EXPECTED_RESULTS_FILE))
    agreement: dict[str, Any] = {"identical": 0, "close": 0, "different": 0, "example": None}
    for expected in expected_results:
        actual = _call_operator(function, expected.sample)
        if _are_identical(actual, expected.result):
            agreement["identical"] += 1
            continue
        mismatch = _describe_mismatch(actual, expected.result)
        if not mismatch:
            agreement["close"] += 1
            continue
        agreement["different"] += 1
        if agreement["example"] is None:
            agreement["example"] = f"{expected.dtype_name} {_format_shapes(expected.sample)}: {mismatch}"
    return agreement


def load_timed_calls(directory: str) -> list[Callable[[], object]]:
    """Return a call of the operator for each timed case that was saved in `directory`."""
    warnings.simplefilter("ignore")
    function, samples = _load_with_operator(os.path.join(directory, _TIMED_SAMPLES_FILE))
    return [functools.partial(function, *args, **kwargs) for args, kwargs in samples]


def _load_op_database() -> Any:
    return importlib.import_module("torch.testing._internal.common_methods_invocations").op_db


def _find_op_info(requested_name: str) -> Any:
    """Return the OpInfo whose full name is `requested_name`, or else one that has it as a short name or an alias."""
    name = requested_name.replace("aten::", "").replace("torch.", "").replace("F.", "nn.functional.")
    database = _load_op_database()
    for op_info in database:
        if op_info.name == name:
            return op_info
    for op_info in database:
        if name in (op_info.aten_name, op_info.name.rpartition(".")[2], *(alias.name for alias in op_info.aliases)):
            return op_info
    message = f"PyTorch has no samples for '{requested_name}'."
    suggestions = difflib.get_close_matches(name, {op_info.name for op_info in database})
    if suggestions:
        message += f" The nearest are {', '.join(suggestions)}."
    raise NoSamplesError(message)


def _select_dtypes(op_info: Any, dtype_names: list[str], device: str) -> list[Any]:
    """Return the dtypes in `dtype_names`. If it is empty, return the supported defaults, or any supported dtype."""
    supported_dtypes = op_info.supported_dtypes(torch.device(device).type)
    requested_dtypes = [getattr(torch, name, name) for name in dtype_names]
    for dtype in requested_dtypes:
        if dtype not in supported_dtypes:
            supported_names = ", ".join(sorted(map(str, supported_dtypes)))
            raise NoSamplesError(f"{op_info.name} has no samples of {dtype} on {device}. It has {supported_names}.")
    default_dtypes = [getattr(torch, name) for name in _DEFAULT_DTYPES if getattr(torch, name) in supported_dtypes]
    return requested_dtypes or default_dtypes or sorted(supported_dtypes, key=str)[:1]


def _collect_samples(op_info: Any, dtypes: list[Any], device: str) -> tuple[list[_TimedCase], list[_ExpectedResult]]:
    """Return the few samples to time, and the results of all samples."""
    cases = []
    expected_results = []
    for dtype in dtypes:
        dtype_name = str(dtype).partition(".")[2]
        samples = list(_iter_samples(op_info, device, dtype))
        timed_samples = _select_timed_samples(op_info.op, samples)
        cases += [_TimedCase(dtype_name, sample) for sample in timed_samples]
        for sample in (*samples, *timed_samples):
            expected_results.append(_ExpectedResult(dtype_name, sample, _call_operator(op_info.op, sample)))
    if not cases:
        raise NoSamplesError(f"None of the samples of {op_info.name} runs on {device}.")
    return cases, expected_results


def _select_reproducible_results(op_info: Any, expected_results: list[_ExpectedResult]) -> list[_ExpectedResult]:
    """Exclude results that differ between two calls in one build, such as those of `empty`."""
    # Only recent releases of PyTorch have this attribute.
    if getattr(op_info, "has_nondeterministic_output", False):
        return []
    return [
        expected
        for expected in expected_results
        if _are_identical(_call_operator(op_info.op, expected.sample), expected.result)
    ]


def _get_public_function(name: str) -> Any:
    """Return `torch.<name>`, or None if it does not exist."""
    try:
        return operator.attrgetter(name)(torch)
    except AttributeError:
        return None


def _save_with_operator(op_info: Any, content: Any, path: str) -> None:
    """Save `content` with a reference to the operator. A public name spares the reader the import of the database."""
    operator_reference = (op_info.name, op_info.variant_test_name)
    if _get_public_function(op_info.name) is op_info.op:
        operator_reference = op_info.name
    torch.save((operator_reference, content), path)


def _load_with_operator(path: str) -> tuple[Any, Any]:
    """Return the operator's function and the content that `_save_with_operator` wrote to `path`."""
    operator_reference, content = torch.load(path, weights_only=False)
    if isinstance(operator_reference, str):
        return _get_public_function(operator_reference), content
    functions = (info.op for info in _load_op_database() if (info.name, info.variant_test_name) == operator_reference)
    return next(functions), content


def _copy_sample(sample: Sample) -> Any:
    """Copy `sample` by serializing it, which unlike `clone` preserves the strides of every tensor."""
    buffer = io.BytesIO()
    torch.save(sample, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


def _iter_samples(op_info: Any, device: str, dtype: Any) -> Iterator[Sample]:
    for sample_input in itertools.islice(op_info.reference_inputs(device, dtype), _MAX_SAMPLES_PER_DTYPE):
        # A few samples contain a function, which cannot be serialized.
        with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
            yield _copy_sample(((sample_input.input, *sample_input.args), dict(sample_input.kwargs)))


def _call_operator(function: Any, sample: Sample) -> Any:
    """Return the flattened result of `function` on a copy of `sample`, or a RuntimeError that describes its failure."""
    args, kwargs = _copy_sample(sample)
    torch.manual_seed(0)
    try:
        return pytree.tree_flatten(function(*args, **kwargs))[0]
    except Exception as error:
        return RuntimeError(f"{type(error).__name__}: {str(error).splitlines()[:1]}")


def _are_identical(actual: Any, expected: Any) -> bool:
    return not _describe_mismatch(actual, expected, rtol=0, atol=0)


def _describe_mismatch(actual: Any, expected: Any, **tolerances: float) -> str:
    """Describe how two results differ, or return "" if they agree within `tolerances` (default: PyTorch's)."""
    errors = [result for result in (expected, actual) if isinstance(result, Exception)]
    if len(errors) == 2:
        return ""
    if errors:
        return f"only one build raises {errors[0]}"
    try:
        torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    except AssertionError as error:
        lines = [line for line in str(error).splitlines() if line]
        summary_lines = [line for line in lines if line.startswith(("Mismatched", "Greatest abs"))]
        return "; ".join(summary_lines or lines[:3])
    except TypeError:
        # `assert_close` does not support the type of this result.
        if repr(actual) != repr(expected):
            return f"{actual!r} is not {expected!r}"[:_MAX_MISMATCH_LENGTH]
    return ""


def _list_tensors(value: Any) -> list[Any]:
    return [leaf for leaf in pytree.tree_flatten(value)[0] if isinstance(leaf, torch.Tensor)]


def _count_elements(value: Any) -> int:
    """Return the element count of the largest tensor in `value`, or 1 if it has no tensor."""
    return max((int(tensor.numel()) for tensor in _list_tensors(value)), default=1)


def _format_shapes(sample: Sample) -> str:
    shapes = ["x".join(map(str, tensor.shape)) or "scalar" for tensor in _list_tensors(sample)]
    return ", ".join(shapes[:_MAX_SHAPES_SHOWN]) or "no tensors"


def _is_contiguous(sample: Sample) -> bool:
    return all(tensor.layout == torch.strided and tensor.is_contiguous() for tensor in _list_tensors(sample))


def _select_timed_samples(function: Any, samples: list[Sample]) -> list[Sample]:
    """Return up to three samples in order of size: the first, which is the simplest, a medium one and a large one."""
    valid_samples = [
        sample
        for sample in samples
        if _count_elements(sample) > 0 and not isinstance(_call_operator(function, sample), Exception)
    ]
    if not valid_samples:
        return []
    preferred_samples = list(filter(_is_contiguous, valid_samples)) or valid_samples
    first_sample = next((sample for sample in preferred_samples if _count_elements(sample) > 1), preferred_samples[0])
    candidates = [first_sample, *_iter_tiled_samples(function, first_sample), *preferred_samples]
    medium_sample = _find_nearest_size(candidates, _MEDIUM_ELEMENT_COUNT)
    large_sample = _find_nearest_size(candidates, _LARGE_ELEMENT_COUNT)
    samples_by_size = {_count_elements(sample): sample for sample in (medium_sample, large_sample, first_sample)}
    return [samples_by_size[size] for size in sorted(samples_by_size)]


def _find_nearest_size(samples: list[Sample], element_count: int) -> Sample:
    def get_size_ratio(sample: Sample) -> float:
        size = _count_elements(sample)
        return max(size / element_count, element_count / size)

    return min(samples, key=get_size_ratio)


def _iter_tiled_samples(function: Any, sample: Sample) -> Iterator[Sample]:
    """Yield ever larger versions of `sample`, while `function` accepts them and stays fast."""
    while _count_elements(sample) < _LARGE_ELEMENT_COUNT:
        tiled_sample = _tile_sample(sample)
        if _count_elements(tiled_sample) == _count_elements(sample):
            return
        start_time = time.thread_time()
        result = _call_operator(function, tiled_sample)
        if isinstance(result, Exception) or _count_elements(result) > _MAX_RESULT_ELEMENT_COUNT:
            return
        sample = tiled_sample
        yield sample
        if time.thread_time() - start_time > _MAX_CALL_SECONDS:
            return


def _tile_sample(sample: Sample) -> Any:
    """Repeat along dimension 0 each tensor that has the rank and the length of the first non-scalar tensor."""
    tensors = [tensor for tensor in _list_tensors(sample) if tensor.dim() > 0]
    if not tensors:
        return sample
    reference = tensors[0]

    def tile_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) and leaf.dim() == reference.dim() and len(leaf) == len(reference):
            return torch.cat([leaf for _ in range(_TILING_FACTOR)])
        return leaf

    return pytree.tree_map(tile_leaf, sample)
