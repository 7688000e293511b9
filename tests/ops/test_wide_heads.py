"""Gemma 4's full layers have heads of 512, and as few as one key head."""

from functools import partial

import pytest

from kithara_lite.self_test import kernels
from kithara_lite.self_test.trial import run_check


@pytest.mark.parametrize("kernel", ["splash", "xla"])
def test_the_output_and_gradients_are_those_of_dense_attention(kernel):
    row = run_check(kernel, partial(kernels.attention, kernel=kernel, size=512, length=512))
    assert row.status == "passed", row.note
