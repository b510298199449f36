"""One module per command. The parameters of its `command` function are the flags, and its docstring is the help."""
