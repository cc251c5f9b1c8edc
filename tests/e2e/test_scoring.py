"""The comparisons of scoring.py must be able to fail."""

from types import SimpleNamespace

import pytest
from scoring import F16_CACHE, assert_replies_follow


def follow(*errors):
    """Judges replies whose log-probabilities are off by these."""
    judge = SimpleNamespace(
        choice=lambda prompt, **_: {"logprobs": {"token_logprobs": [0] * len(prompt)}}
    )
    replies = [([1] * len(each), each) for each in errors]
    assert_replies_follow(judge, [[1]] * len(errors), replies, F16_CACHE)


def test_replies_may_have_a_few_outliers():
    follow([0.001] * 58 + [2, 2], [0.002] * 40)


@pytest.mark.parametrize(
    "errors",
    [
        [[0] * 31 + [2] * 29],
        [[0] * 180 + [2] * 20],
        [[0] * 200, [2] * 4],
        [[0.04] * 60],
        [[0] * 59 + [float("nan")]],
    ],
    ids=["nearly-half", "a-tenth", "one-short-reply", "all-a-little", "nan"],
)
def test_replies_that_are_partly_wrong_fail(errors):
    with pytest.raises(AssertionError):
        follow(*errors)
