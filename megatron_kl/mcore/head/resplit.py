"""Line a teacher's shards of the vocabulary up with the policy's, where the two are padded to different widths."""

import dataclasses

import torch.distributed as dist
from torch import Tensor

from megatron_kl.distributed import groups
from megatron_kl.mcore.model.chunks import Chunks


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resplit:
    """`teacher_width` and `policy_width` are the padded sizes of the whole vocabulary, which `group` shares."""

    teacher_width: int
    policy_width: int
    group: groups.Group

    @classmethod
    def between(cls, *, teacher: Chunks, policy: Chunks) -> "Resplit":
        return cls(
            teacher_width=teacher.models[-1].vocab_size, policy_width=policy.models[-1].vocab_size, group=policy.tp
        )

    @property
    def shard_width(self) -> int:
        """This is the width of the policy's shard."""
        return self.policy_width // groups.size(self.group)

    def changes(self, width: int) -> bool:
        """Say whether a teacher that holds `width` tokens on each rank needs it. Without TP the ops take any width."""
        is_lined_up = width == self.shard_width and self.teacher_width == self.policy_width
        return groups.size(self.group) > 1 and not is_lined_up

    def rows(self, held: Tensor) -> Tensor:
        """Take the teacher's rows [V'/tp, ...], or all V' of them, and return a copy of those in the policy's shard.

        Rows that the teacher lacks are padding, and become 0. It takes one all-to-all, and no memory but its result.
        """
        rank = groups.rank(self.group)
        result = held.new_zeros(self.shard_width, *held.shape[1:])
        if len(held) == self.teacher_width:
            mine = held[rank * self.shard_width :][: self.shard_width]
            result[: len(mine)] = mine
            return result
        ranks = range(groups.size(self.group))
        sent = [self._shared(teacher_rank=rank, policy_rank=other) for other in ranks]
        received = [self._shared(teacher_rank=other, policy_rank=rank) for other in ranks]
        dist.all_to_all_single(
            result[: sum(received)],
            held[: sum(sent)].contiguous(),
            output_split_sizes=received,
            input_split_sizes=sent,
            group=self.group,
        )
        return result

    def _shared(self, *, teacher_rank: int, policy_rank: int) -> int:
        """Return how many tokens a shard of the teacher and one of the policy have in common."""
        teacher_shard = self.teacher_width // groups.size(self.group)
        start = max(teacher_rank * teacher_shard, policy_rank * self.shard_width)
        stop = min((teacher_rank + 1) * teacher_shard, (policy_rank + 1) * self.shard_width)
        return max(stop - start, 0)
