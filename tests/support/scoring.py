"""The scoring ops in float64 autograd, on the whole vocabulary."""

import contextlib
import dataclasses

import torch
import torch.distributed as dist

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CPU_BACKENDS = ["torch", "triton", "native"]
BACKENDS = CPU_BACKENDS if DEVICE == "cpu" else ["torch", "triton"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@dataclasses.dataclass
class Case:
    """Per-token inputs for `shape`, from a seed."""

    shape: tuple
    vocab: int
    estimator: str = "k3"
    temperature: object = 0.7  # or "tensor"
    old: bool = False
    seed: int = 0

    def __post_init__(self):
        self.generator = torch.Generator().manual_seed(self.seed)
        self.labels = torch.randint(self.vocab, self.shape, generator=self.generator).to(DEVICE)
        self.labels[self.normal(*self.shape) > 1.2] = -100
        self.mask = (self.normal(*self.shape) > -0.8) * 0.5
        self.live = (self.mask != 0) & (self.labels != -100)
        self.upstream = self.normal(3, *self.shape)
        if self.temperature == "tensor":
            self.temperature = 0.5 + self.normal(*self.shape).abs()

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(DEVICE)

    def _log_softmax(self, logits):
        temperature = torch.as_tensor(self.temperature, dtype=torch.float64, device=DEVICE)[..., None]
        return (logits.double()[..., : self.vocab] / temperature).log_softmax(-1)

    def expected(self, logits, ref_logits):
        """[logprobs, entropy, kl], and the keywords that ask the op for the same."""
        p, q = self._log_softmax(logits), self._log_softmax(ref_logits).detach()
        logprobs = p.gather(-1, self.labels.clamp(min=0)[..., None])[..., 0]
        options = {"estimator": self.estimator, "entropy": True, "mask": self.mask, "temperature": self.temperature}
        if self.estimator == "full":
            kl = (p.exp() * (p - q)).sum(-1)
        else:
            ref, old = (logprobs.detach() + self.normal(2, *self.shape)).float().masked_fill(~self.live, torch.nan)
            options.update(ref_logprobs=ref, old_logprobs=old if self.old else None)
            d = logprobs - ref.nan_to_num()
            k3 = (-d).exp() - 1 + d
            kl = {"k1": d, "k2": d * d / 2, "k3": k3, "low_var_kl": k3.clamp(max=10), "abs": d.abs()}
            kl = kl[self.estimator.rstrip("+")]
            kl = kl.detach() + d * d / 2 - (d * d / 2).detach() if "+" in self.estimator else kl
            kl = kl * (logprobs - old).nan_to_num().exp().detach() if self.old else kl
        results = [torch.where(self.live, x, 0) for x in (logprobs, -(p.exp() * p).sum(-1), kl)]
        return results, {**options, "vocab_size": self.vocab}

    def loss(self, results):
        return sum((weight * result).sum() for weight, result in zip(self.upstream, results, strict=True))

    def check_values(self, scores, expected, tolerance=1e-5):
        assert torch.equal(scores.mask, self.live)
        for got, wanted, rtol in zip(outputs(scores), expected, (0, 0, tolerance), strict=True):
            assert got.dtype == torch.float32
            torch.testing.assert_close(got.double(), wanted, atol=tolerance * (2 if rtol else 1), rtol=rtol)
            assert not got[~self.live].any()


def outputs(scores):
    return scores.logprobs, scores.entropy, scores.kl


def check_grad(got, wanted, tolerance=2e-5):
    """To the dtype's last place (Triton's interpreter truncates), plus a share of the largest entry."""
    largest = max(wanted.abs().max().item(), 1.0) if wanted.numel() else 1.0
    torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(got.dtype).eps, atol=tolerance * largest)


@contextlib.contextmanager
def collectives():
    """Collects the name of each real collective, as the profiler sees it."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name for event in profile.events() if event.name.startswith("c10d::")]


def groups_of(*sizes):
    """This rank's group of each size."""
    return [dist.new_subgroups(size)[0] for size in sizes]
