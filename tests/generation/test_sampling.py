"""The choice of tokens, against the probabilities that transformers' warpers leave."""

import pytest
import torch
import transformers as hf

import accel
from accel.decoding.sampling import Request, Sampling, choose_tokens, noise_code

DRAWS = 8000
WORDS = 600
"""Two blocks and a part of one."""


def codes_of(sampling, count, key=(0, 3)):
    return torch.tensor([noise_code(sampling, Request([1], key), sample) for sample in range(count)])


def assert_follows(counts, probabilities):
    """A chi-squared test at five standard deviations, with the rare outcomes taken together."""
    assert not counts[probabilities == 0].any()
    expected = probabilities * counts.sum()
    is_rare = expected < 5
    counts, expected = (torch.cat([each[~is_rare], each[is_rare].sum()[None]]) for each in (counts, expected))
    statistic = ((counts - expected) ** 2 / expected.clamp(min=1)).sum()
    assert statistic < len(counts) + 5 * (2 * len(counts)) ** 0.5


def warped(logits, sampling):
    logits = hf.TemperatureLogitsWarper(sampling.temperature)(None, logits)
    if sampling.top_k:
        logits = hf.TopKLogitsWarper(sampling.top_k)(None, logits)
    return hf.TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize(
    "sampling",
    [Sampling(1.0), Sampling(0.6), Sampling(1.5, top_p=0.7), Sampling(1.0, top_k=9), Sampling(2.0, 0.8, 40)],
    ids=str,
)
@pytest.mark.parametrize("usual_nucleus", [4, 1024])
def test_frequencies_follow_the_probabilities(sampling, usual_nucleus, monkeypatch):
    monkeypatch.setattr("accel.decoding.sampling._USUAL_NUCLEUS", usual_nucleus)
    logits = 2 * torch.randn(1, WORDS, generator=torch.Generator().manual_seed(0))
    logits[0, 256:300] = -torch.inf
    tokens = choose_tokens(logits.expand(DRAWS, -1), sampling, codes_of(sampling, DRAWS), 0)[:, 0]
    assert_follows(tokens.bincount(minlength=WORDS), warped(logits, sampling)[0])


@pytest.mark.parametrize("change", [{"position": 1}, {"seed": 1}, {"key": (1, 3)}, {"key": (0, 4)}], ids=str)
def test_the_noise_is_independent_between_positions_seeds_and_examples(change):
    logits = torch.full((DRAWS, WORDS), -torch.inf)
    words = [0, 1, 2, 256, 257, 599]
    logits[:, words] = 0

    def draw(position=0, seed=0, key=(0, 3)):
        sampling = Sampling(1.0, seed=seed)
        tokens = choose_tokens(logits, sampling, codes_of(sampling, DRAWS, key), position)[:, 0]
        return torch.searchsorted(torch.tensor(words), tokens.long())

    assert_follows((6 * draw() + draw(**change)).bincount(minlength=36), torch.full([36], 1 / 36))


def test_a_choice_survives_rounding_and_other_rows():
    logits = torch.randn(2000, WORDS, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(1.0)
    codes = codes_of(sampling, len(logits))
    tokens = choose_tokens(logits, sampling, codes, 5)[:, 0]
    assert torch.equal(choose_tokens(logits[::7] * (1 + 1e-6), sampling, codes[::7], 5)[:, 0], tokens[::7])


@pytest.mark.parametrize("setting", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -2}])
def test_settings_out_of_range_are_refused(setting):
    with pytest.raises(accel.ConfigurationError, match=f"{next(iter(setting))} must be"):
        Sampling(**setting)
