"""Each trainer that people already run has one thin adapter here, with `install()` and `uninstall()`."""
