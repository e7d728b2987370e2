"""ms-swift's --external_plugins takes this file. `python -m megatron_kl.hosts.ms_swift.plugin` prints its path."""

import os
import sys

from megatron_kl.hosts import ms_swift

if __name__ == "__main__":
    print(__file__)
else:
    # ms-swift puts a plugin's folder first on the path, where our sft.py or grpo.py would hide a user's.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ms_swift.install()
