"""How often `train` makes the host wait for a simulated device."""

from tests.support.commands import execute
from tests.support.strict_device import counting, on_strict_ranks

OPTIONS = {
    "model": "builtin",
    "prompts": "builtin",
    "reward": "count-up",
    "batch_size": 4,
    "max_new_tokens": 2,
    "steps": 1,
    "entropy_coef": 0.1,
    "kl_backend": "torch",
    "dtype": "fp32",
    "save_interval": 0,
    "export": False,
}


def _train_and_count(folder):
    for name, layout in {"one": {"micro_batch_size": 4}, "four": {"micro_batch_size": 1, "packed": True}}.items():
        with counting() as counts:
            execute("train", **OPTIONS, **layout, output=folder / name)
        assert counts.of("launch", inside="Trainer._loss")
        assert counts.of("upload", inside="RankBatches.__init__")
        for place in ("Trainer._loss", "RankBatches.__init__"):
            assert not counts.of("sync", inside=place), counts.of("sync", inside=place)


def test_collation_and_the_loss_never_wait_for_the_device(tmp_path):
    on_strict_ranks(1, _train_and_count, tmp_path)
