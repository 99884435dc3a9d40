"""Two rewards for configs/recipes/grpo.jsonnet. Pass `--include-package examples.rewards`."""

import re

import accel


@accel.reward("last_number")
def last_number(completions, answer, **fields):
    """1 if the last number of the completion is the record's `answer`."""
    numbers = [re.findall(r"\d+", completion)[-1:] for completion in completions]
    return [float(last == [str(wanted)]) for last, wanted in zip(numbers, answer, strict=True)]


@accel.reward("is_short")
def is_short(completion_ids, **fields):
    """1 for a single token, and less for each further one."""
    return [len(ids) ** -0.5 for ids in completion_ids]
