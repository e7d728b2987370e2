"""One thin adapter for each trainer that people already run. Each has `install()` and `uninstall()`."""
