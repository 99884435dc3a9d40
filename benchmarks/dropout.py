"""What portable dropout costs: a training step with it, against the same step with torch's dropout, on one thread."""

import argparse
import copy
import tempfile
from itertools import count

import torch
import transformers as hf

import accel
from accel.data.order import ExampleKey
from accel.parallel.dropout.portable import make_dropout_portable
from benchmarks.harness import RATE, race, report

# The published sizes and rates. The time doesn't depend on the weights, so they are random.
MODELS = {
    "distilbert": (hf.DistilBertConfig, "sequence_classification"),
    "gpt2": (hf.GPT2Config, "causal_lm"),
}
TINY = {"num_hidden_layers": 1, "hidden_size": 24, "vocab_size": 1000}
# Rows and length. Attention's masks grow with the square of the length.
SHAPES = [(8, 128), (2, 512)]
ROUNDS = 8


class Loop:
    """A bare one, so that nothing else in a step makes the masks' share look smaller."""

    def __init__(self, model, batch):
        self._model = model
        self._batch = batch
        self._optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
        self._epochs = count()

    def step(self):
        epoch = next(self._epochs)
        with accel.running(tuple(ExampleKey(epoch, row) for row in range(len(self._batch["tokens"])))):
            self._model(**self._batch)["loss"].backward()
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self._batch["tokens"].numel()


def make_batch(task, rows, length):
    ids = torch.randint(1, 1000, (rows, length + 1))
    if task == "causal_lm":
        return {"tokens": ids[:, :-1], "labels": ids[:, 1:]}
    return {"tokens": ids[:, 1:], "mask": torch.ones(rows, length, dtype=torch.long), "labels": ids[:, 0] % 2}


def compare(name, is_tiny):
    config, task = MODELS[name]
    with tempfile.TemporaryDirectory() as folder:
        config(**TINY if is_tiny else {}).save_pretrained(folder)
        plain = accel.Model.by_name("huggingface")(folder, task, pretrained=False).train()
    portable = copy.deepcopy(plain)
    make_dropout_portable(portable, 0, make_batch(task, 1, 8), torch.device("cpu"))

    for rows, length in [(2, 8)] if is_tiny else SHAPES:
        batch = make_batch(task, rows, length)
        loops = {"portable dropout": Loop(portable, batch), "torch's dropout": Loop(plain, batch)}
        results = race(loops, ROUNDS, warm_up=1)
        report(f"{name}, {rows} rows of {length} tokens", results, subject="portable dropout")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", "--quick", action="store_true", help="check only that the benchmark runs")
    parser.add_argument("--model", choices=MODELS, help="only this one")
    command = parser.parse_args()

    torch.set_num_threads(1)
    accel.init_distributed(device="cpu")
    for name in [command.model] if command.model else MODELS:
        compare(name, command.tiny)


if __name__ == "__main__":
    main()
