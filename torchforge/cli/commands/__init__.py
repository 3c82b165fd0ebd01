"""One module for each command. It defines `SUMMARY`, `add_arguments` and `run`, and its docstring is the help text.

A parser that sets the default `runs_child` leaves standard output to the child process. A parser that sets the default
`passed_on` receives the arguments after `--` in that attribute.
"""
