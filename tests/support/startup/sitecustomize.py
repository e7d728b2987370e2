"""Every Python that a test starts finds this on its path, and so runs it first."""

import gc

# Importing torch and Megatron makes millions of objects that stay. By default, the collector keeps going over them.
gc.set_threshold(100_000)
