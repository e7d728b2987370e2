"""The native kernels' AVX2 build rounds sixteen numbers to bf16 at once, so narrower rows don't reach that code."""

import torch

from tests.ops.kernels import test_native

pytestmark = test_native.pytestmark
each_instruction_set = test_native.each_instruction_set


def test_sixteen_numbers_at_once_are_rounded_as_torch_does(each_instruction_set):
    test_native.test_every_half_precision_number_is_read_and_rounded_as_torch_does(torch.bfloat16, width=16)
