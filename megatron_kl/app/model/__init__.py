"""The model that `train` and `score` build, and its batches. `layout` imports no torch, so nothing is imported here."""
