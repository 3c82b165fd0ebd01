"""Builds the overlay. A copy runs under the target Python for `cmake --build`, so it must work on Python 3.9.

Start with `driver`, which checks whether the overlay is current, and `pipeline`, which runs the stages if it is not.

Terms used in this package:

- The *base commit* is the commit that the wheel was built from. An *edit* is any difference from it.
- A *variant* is a CPU instruction set (DEFAULT, AVX2 or AVX512). PyTorch compiles each CPU kernel once per variant.
- A *slice* is a generated source reduced to the definitions that the edits affect.
- A *bundle* is several slices compiled as one translation unit.
- A *refusal* is a `cannot-overlay` finding: an error that names the file whose edit cannot be overlaid, and the reason.
"""
