"""This package builds the model of `train` and `score`. It imports nothing here, since `layout` needs no torch."""
