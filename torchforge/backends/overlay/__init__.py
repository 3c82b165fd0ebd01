"""The overlay back end: compiles only what the user's edits affect, and loads it over a prebuilt torch wheel.

`engine` builds the overlay. It needs only the standard library, because a copy of it runs under the target Python for
a bare `cmake --build`. The other modules connect the engine to forge's commands.
"""
