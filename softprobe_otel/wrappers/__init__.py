"""`tool()` and the `wrap_*` functions, which tape a Python function's calls."""
