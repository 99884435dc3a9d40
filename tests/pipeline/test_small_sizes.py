"""One capture serves sizes of 0 and 1 too, unless the model does something else with them."""

import pytest
import torch
from torch import nn

from accel.parallel.pipeline.graph.batches import FlatBatch
from accel.parallel.pipeline.graph.subgraphs import Subgraph
from accel.parallel.pipeline.program import Program

HOST = torch.device("cpu")
# Each way to go on from (rows, 3), and the captures that it needs for 4 rows, then 1, and then none.
WAYS = {
    "plainly": (lambda hidden: hidden.flatten()[None].tanh() * hidden.shape[0], [1, 1, 1]),
    "branching on one row": (lambda hidden: -hidden if hidden.shape[0] == 1 else hidden, [1, 2, 2]),
    "branching on none": (lambda hidden: hidden if hidden.shape[0] else hidden.sum() + 1, [1, 1, 2]),
    "dividing by at least one": (lambda hidden: (hidden.sum() + 1) / max(hidden.shape[0], 1), [1, 1, 2]),
    "branching on a sum": (lambda hidden: -hidden if hidden.shape[0] - 1 >= 2 else hidden, [1, 2, 3]),
    "squeezing": (lambda hidden: hidden * hidden.squeeze().dim(), [1, 2, 2]),
    "taking two rows": (lambda hidden: hidden * hidden[:2].shape[0], [1, 2, 3]),
}


class Sized(nn.Linear):
    def forward(self, inputs, way):
        return {"loss": WAYS[way][0](super().forward(inputs)).sum()}


@pytest.mark.parametrize("way", WAYS)
def test_a_graph_is_used_again_only_where_it_computes_what_the_model_does(way):
    model = Sized(3, 3)
    program = Program(model, HOST)
    captures = []
    for rows in (4, 1, 0):
        inputs = torch.randn(rows, 3)
        bound = program.bind(FlatBatch.of({"inputs": inputs, "way": way}))
        whole = Subgraph(bound.variant.graph, 0, len(bound.variant.graph.nodes))
        [loss] = whole.module(*whole.arguments(model.get_parameter, [inputs], bound.sizes, HOST))
        torch.testing.assert_close(loss, model(inputs, way)["loss"])
        captures.append(program.captures)
    assert captures == WAYS[way][1]
