"""The incremental build checks, which run before and after ninja and detect the changes that ninja misses.

ninja reruns a step only if a declared input is newer than its output, or if its command changed. These checks compare
file signatures and content, track undeclared inputs, and verify the outputs too.

- `build` runs a whole build. `standalone` is the entry point for `cmake --build` and for a ninja started directly.
- `graph` decides when CMake has to run again.
- `steps` decides which build steps have to run again.

The state is stored in the *records directory*, `<build directory>/forge`.
"""
