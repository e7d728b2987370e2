"""This package simulates a GPU that runs the PTX which Triton compiles. Nothing here is a result from a GPU.

Every thread has its own registers and its own place in the code. The simulation raises a `Fault` for an access out of
bounds, a misaligned access, a data race, a barrier that only some threads reach, and an instruction that it doesn't
know. It keeps fused multiply-adds, flushing to zero, integer wrap-around and the way that `max` treats NaN.

It leaves out whatever ptxas does to the PTX afterwards, and all timing. Approximate instructions such as `ex2.approx`
are computed to full precision.
"""
