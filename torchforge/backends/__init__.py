"""The kinds of build. Other packages use them only through `Backend`, `CMakeBackend` and `factory`."""
