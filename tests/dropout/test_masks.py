"""The masks themselves: their rate, their independence, and what they do to a tensor."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from accel.data.microbatches import running
from accel.kernels.dropout_masks import span_mask
from accel.parallel.dropout.functional import attention_seeds
from accel.parallel.dropout.places import TokenPlaces, exchanged, placed, split_between
from tests.dropout.support import keys_of, portable

# A fair mask goes beyond this many standard deviations once in two million tries.
SIGMAS = 5


class Calls(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        self.parts = nn.ModuleDict(parts)

    def forward(self, values):
        return self.function(values, **self.parts)


def run(function, values, rows=None, cycle=0, seed=0, **parts):
    model = portable(Calls(function, **parts), seed, {"values": values.clone()})
    with running(keys_of(rows or range(len(values)), cycle)):
        return model(values)


def mask(shape=(32, 64, 128), rate=0.5, **options):
    return run(lambda ones: F.dropout(ones, rate), torch.ones(shape), **options) != 0


def assert_independent(*masks):
    """At a rate of one half, the parity of independent masks is a fair coin."""
    parity = sum(one.long() for one in masks) % 2
    assert abs(parity.double().mean() - 0.5) < SIGMAS * 0.5 / parity.numel() ** 0.5


@pytest.mark.parametrize("rate", [0.001, 0.1, 0.5, 0.9])
def test_the_rate_holds_for_all_and_for_each_example_position_and_feature(rate):
    dropped = (~mask(rate=rate)).double()
    variance = rate * (1 - rate)
    assert abs(dropped.mean() - rate) < SIGMAS * (variance / dropped.numel()) ** 0.5
    for axis, size in enumerate(dropped.shape):
        rates = dropped.movedim(axis, 0).flatten(1).mean(1)
        chi_squared = ((rates - rate) ** 2).sum() * dropped.numel() / size / variance
        assert abs(chi_squared - size) < SIGMAS * (2 * size) ** 0.5


@pytest.mark.parametrize("axis", [0, 1, 2], ids=["examples", "positions", "features"])
def test_any_two_slices_are_uncorrelated(axis):
    signs = mask().movedim(axis, 0).flatten(1).double() * 2 - 1
    first, second = torch.triu_indices(len(signs), len(signs), 1)
    scores = (signs @ signs.T)[first, second] / signs.shape[1] ** 0.5
    assert scores.abs().max() < SIGMAS
    assert abs(scores.square().mean() - 1) < SIGMAS * (2 / len(scores)) ** 0.5


@pytest.mark.parametrize("axes", list(itertools.combinations(range(3), 2)))
def test_the_corners_of_a_square_are_independent(axes):
    """They would not be in a mask that is a row's bits combined with a column's."""
    kept = mask().movedim(axes, (0, 1))
    assert_independent(kept[::2, ::2], kept[1::2, ::2], kept[::2, 1::2], kept[1::2, 1::2])


def test_masks_are_independent_across_seeds_and_epochs():
    assert torch.equal(mask(), mask())
    assert_independent(mask(), mask(seed=1))
    assert_independent(mask(), mask(cycle=1))
    assert_independent(mask(cycle=1), mask(seed=1))


def test_each_layer_and_each_use_of_a_layer_draws_anew():
    class Layer(nn.Linear):
        def forward(self, ones):
            return F.dropout(ones)

    def draws(ones, first, second, plain):
        return [first(ones), second(ones), first(ones), plain(ones), plain(ones), F.dropout(ones), F.dropout(ones)]

    results = run(draws, torch.ones(8, 32, 64), first=Layer(1, 1), second=Layer(1, 1), plain=nn.Dropout())
    for one, other in itertools.combinations(results, 2):
        assert_independent(one != 0, other != 0)


def test_a_mask_is_the_same_in_every_release():
    """A stored run goes on with the masks that it would have had."""
    bits = "".join(str(int(bit)) for bit in mask((2, 2, 8)).flatten())
    assert bits == "11100001000011011100111111010100"


FORMS = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "in place": lambda x: F.dropout(x, 0.3, inplace=True),
    "1d": lambda x: F.dropout1d(x[..., 0], 0.3),
    "2d": lambda x: F.dropout2d(x, 0.3),
    "3d": lambda x: F.dropout3d(x[..., None], 0.3),
    "alpha": lambda x: F.alpha_dropout(x, 0.3, True),
    "feature alpha": lambda x: F.feature_alpha_dropout(x, 0.3, True),
    "native": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "keywords": lambda x: torch.dropout(input=x, p=0.3, train=True),
    **{
        name + suffix: lambda x, name=name + suffix: getattr(torch, name)(x, 0.3, True)
        for name in ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")
        for suffix in ("", "_")
    },
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_each_form_does_what_torchs_does(form):
    def inputs(rows):
        return torch.full((rows, 16, 3, 3), 2.0)

    own_input = inputs(6)
    torch_input = inputs(6)
    own = run(form, own_input)
    torchs = form(torch_input)

    torch.testing.assert_close(own.unique(), torchs.unique())
    assert (own is own_input) == (torchs is torch_input)
    assert own.flatten(2).diff().any() == torchs.flatten(2).diff().any()  # whole channels, or single elements
    assert torch.equal(run(form, inputs(2), rows=[4, 1]), own[[4, 1]])


def test_rates_of_0_and_1_and_bad_ones_are_as_in_torch():
    assert mask((2, 3), 0.0).all()
    assert not mask((2, 3), 1.0).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        mask((2, 3), 1.5)


ALLOWED = torch.tensor([[1, 0, 1, 1, 0], [0] * 5, [1] * 5, [0, 1, 1, 0, 0], [1] * 5]).bool()


@pytest.mark.parametrize(
    "options",
    [{}, {"is_causal": True}, {"attn_mask": ALLOWED}, {"attn_mask": ALLOWED * 2.0, "scale": 0.3}, {"enable_gqa": True}],
    ids=lambda options: "-".join(options),
)
def test_attention_is_torchs_with_the_mask_of_eager_attention(options):
    torch.manual_seed(0)
    query = torch.randn(3, 4, 5, 5)
    heads = 2 if "enable_gqa" in options else 4

    def weights(query, rate):  # with the identity as its values, attention gives its weights
        values = torch.eye(5).expand(len(query), heads, 5, 5)
        return F.scaled_dot_product_attention(query, query[:, :heads].cos(), values, dropout_p=rate, **options)

    eager = run(lambda query: F.dropout(weights(query, 0.0), 0.25), query)
    torch.testing.assert_close(run(lambda query: weights(query, 0.25), query), eager)


# Two examples, of 3 and 4 tokens, in one row.
JOINED = TokenPlaces(torch.tensor([[0, 0, 0, 1, 1, 1, 1]]), torch.tensor([[0, 1, 2, 0, 1, 2, 3]]))


def mask_within(context, shape):
    def drop(_):
        with context():
            return F.dropout(torch.ones(shape))

    model = portable(Calls(drop), example={"values": torch.ones(2)})
    with running(keys_of([0, 1])):
        return model(None) != 0


@pytest.mark.parametrize("shape", [(1, 7, 7), (7, 7)])
def test_joined_rows_get_the_masks_of_padded_ones(shape):
    padded = mask((2, 4, 7))
    assert torch.equal(mask_within(lambda: placed(JOINED), shape).view(7, 7), torch.cat([padded[0, :3], padded[1]]))


def test_a_span_of_some_heads_gets_the_mask_of_padded_attention():
    def seeds(_):
        with exchanged(JOINED, part=1, parts=2):
            return attention_seeds(torch.ones(1, 3, 7, 8))

    second_example = run(seeds, torch.ones(2))[0, :, 3:]
    assert torch.equal(span_mask(second_example, torch.arange(4), 0.5), mask((2, 6, 4, 4))[1, 3:])


def test_stacked_sides_get_their_examples_mask():
    def drop(ones):
        with placed(TokenPlaces(torch.arange(len(ones)).repeat(2)[:, None])):
            return F.dropout(torch.cat([ones, ones]))

    assert torch.equal(run(drop, torch.ones(3, 4, 8)) != 0, mask((3, 4, 8)).repeat(2, 1, 1))


@pytest.mark.parametrize(("shape", "axis"), [((2, 4, 8), 2), ((2, 4, 4, 4), 1)], ids=["features", "heads"])
def test_a_part_of_the_features_or_heads_gets_its_part_of_the_mask(shape, axis):
    def block(ones, up, down):
        inner = F.dropout(up(ones))
        return inner != 0, F.dropout(down(ones)) != 0

    whole, after = run(block, torch.ones(shape), up=nn.Identity(), down=nn.Identity())
    up = nn.Identity()
    down = nn.Identity()
    split_between([up], [down], part=1)
    part, after_part = run(block, torch.ones(shape).chunk(2, axis)[1], up=up, down=down)

    assert torch.equal(part, whole.chunk(2, axis)[1])
    assert torch.equal(after_part, after.chunk(2, axis)[0])
