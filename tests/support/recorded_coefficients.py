"""For runs that an earlier release stored, whose rule of PI control chose other coefficients than today's would."""

from megatron_kl import PIKLController
from tests.support.models import read_jsonl


def follow_recorded_coefficients(metrics_file, *, resumed_at):
    """Make PI control in this process choose what that run did, so that all else can be compared with it.

    The resumed step's own coefficient still has to come from the checkpoint.
    """
    rows = read_jsonl(metrics_file)[resumed_at + 1 :]
    coefs = iter([value for row in rows for name, value in row.items() if name.endswith(("kl/coef", "_coeff"))])
    PIKLController._wanted = lambda self, *_: next(coefs, self.value)
