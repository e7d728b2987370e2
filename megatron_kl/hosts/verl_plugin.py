"""verl imports this `verl.plugins` entry point in every process, so it does nothing until MEGATRON_KL is set."""

import os

if os.environ.get("MEGATRON_KL", "0") not in ("", "0"):
    try:
        from megatron_kl.hosts import verl

        verl.install(os.environ["MEGATRON_KL"])
    except Exception as error:
        # verl swallows a plugin's Exception, and would train on without us.
        raise SystemExit(f"megatron-kl: MEGATRON_KL is set, but the plugin can't start: {error}") from error
