"""Small models around a piece of code that drops, and their gradients when the same rows are batched in other ways."""

import torch
from torch import nn

from accel.data.microbatches import running
from accel.data.order import ExampleKey
from accel.parallel.dropout.portable import make_dropout_portable

HOST = torch.device("cpu")
WIDTH = 4
LENGTHS = [4, 2, 3, 4, 1, 2, 3, 3]
# Among these are one row alone, and as many rows as tokens, as features and as heads.
BATCHINGS = [[[row] for row in range(8)], [[0, 1, 2, 3], [7, 6, 5, 4]], [[1, 5], [2, 6, 7], [4, 0, 3]]]
ALL = [list(range(8))]


def keys_of(rows, cycle=0):
    return tuple(ExampleKey(cycle, row) for row in rows)


def batch_of(rows):
    tokens = [torch.arange(LENGTHS[row]) + row + 1 for row in rows]
    return {"tokens": nn.utils.rnn.pad_sequence(tokens, batch_first=True)}


class Around(nn.Module):
    """`function(self, hidden, is_real)` maps (rows, length, width) to the same shape."""

    def __init__(self, function, **parts):
        super().__init__()
        self.embed = nn.Embedding(16, WIDTH)
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, tokens):
        is_real = tokens != 0
        hidden = self.function(self, self.embed(tokens), is_real)
        return {"loss": (hidden.sin().sum(-1) * is_real).sum()}


def portable(model, seed=0, example=None):
    make_dropout_portable(model, seed, example or batch_of([0, 1]), HOST)
    return model


def gradient(model, batching, backward=torch.Tensor.backward):
    model.zero_grad()
    for rows in batching:
        with running(keys_of(rows)):
            loss = model(**batch_of(rows))["loss"]
        backward(loss)
    return flat_gradient(model)


def flat_gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None])


def assert_batchings_agree(model):
    whole = gradient(model, ALL)
    for batching in BATCHINGS:
        torch.testing.assert_close(gradient(model, batching), whole)
    assert not torch.allclose(gradient(model.eval(), ALL), whole, atol=1e-3), "nothing was dropped"
    model.train()
