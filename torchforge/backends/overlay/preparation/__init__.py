"""Creates what most edits over a wheel need before the first edit, in the user's cache for all checkouts.

`supervisor` starts and stops `worker`, which creates the base commit's generated code and index. `samples` has the
sources from which it derives precompiled headers. Builds do not depend on any of this: they create a missing result
themselves, under the same lock from `runtime/work_locks.py`.
"""
