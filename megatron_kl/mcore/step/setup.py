"""What all passes on the policy's weights have in common, from one rollout batch to the next."""

import dataclasses

from megatron_kl.mcore.head.head import Head, Task
from megatron_kl.mcore.model.chunks import Chunks
from megatron_kl.mcore.state import KLState
from megatron_kl.mcore.step.microbatch import Current, MicroBatch
from megatron_kl.mcore.step.references import References
from megatron_kl.rl.kl_term import KLTerm
from megatron_kl.rl.policy_loss import ImportanceSampling
from megatron_kl.settings import PlainLoss, RegularizerSettings


@dataclasses.dataclass(kw_only=True)
class Setup:
    chunks: Chunks
    head: Head | None  # None except on the last pipeline stage
    settings: RegularizerSettings
    term: KLTerm  # as the settings give it. A batch may make its default more exact.
    correction: ImportanceSampling | None
    entropy: bool
    plain_loss: PlainLoss | None
    references: References
    state: KLState
    current: Current | None = None  # while the user's loss_func runs


def policy_task(micro: MicroBatch, term: KLTerm) -> Task:
    """Ask for the logprobs, and for a dense divergence if the reference has left its hidden states or its top k."""
    if micro.teacher is None and micro.parts is None and micro.request.ref_top_ids is None:
        return Task(micro.request)
    request = micro.request._replace(estimator=term.estimator, jsd_beta=term.jsd_beta, rest=term.rest)
    if term.samples_rest:  # the ratio is always to the sampler, also where the policy loss has another anchor
        request = request._replace(ref_logprobs=micro.ref_logprobs, old_logprobs=micro.sampler_logprobs)
    return Task(request, teacher=micro.teacher, parts=micro.parts)
