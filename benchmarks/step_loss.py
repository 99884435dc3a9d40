"""Peak memory of a step loss over 256 pairs, 16 at a time: `python -m benchmarks.step_loss [--tiny] [CASE...]`.

Each run has a process of its own, and takes two steps, so that AdamW's state is there during the second. All pairs are
equally long, and so all microbatches equally large. The case `resident` is the process as it runs. In `held`, the
allocator gives freed memory back at once, so the peak is that of the tensors, without the gaps between them.
"""

import json
import random
import tempfile
from functools import partial
from pathlib import Path

import accel
from accel.common import devices
from accel.common.processes import return_freed_memory
from accel.testing import run_distributed
from benchmarks.harness import parse_command

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TINY = {"hidden_size": 12, "intermediate_size": 12, "num_hidden_layers": 1}
AT_A_TIME = 16
STEPS = 2
WORDS_IN = {"source": 14, "target": 62}
WORDS = ["river", "stone", "window", "green", "north", "bread", "music", "train", "winter", "paper", "small", "light"]
MB = 2**20


def write_pairs(path, count):
    generator = random.Random(0)
    with path.open("w") as lines:
        for _ in range(count):
            pair = {side: " ".join(generator.choices(WORDS, k=length)) for side, length in WORDS_IN.items()}
            print(json.dumps(pair), file=lines)


def measure(folder, pairs, case, is_tiny, job):
    """The peak above that of the process with its libraries loaded, and the seconds of the last step."""
    import transformers

    if case == "held":
        return_freed_memory()
    assert transformers.BertModel and transformers.AutoTokenizer  # they load on first use
    idle = devices.peak_memory(devices.HOST)
    write_pairs(folder / "pairs.jsonl", STEPS * pairs)
    model = {"type": "huggingface", "model_name": MODEL, "task": "embedding"}
    config = {
        "dataset_reader": {"type": "text_pairs", "tokenizer": {"type": "huggingface", "model_name": MODEL}},
        "train_data_path": str(folder / "pairs.jsonl"),
        "model": model | ({"config": TINY, "pretrained": False} if is_tiny else {}),
        "data_loader": {"global_batch_size": pairs, "batch_size": AT_A_TIME},
        "trainer": {"optimizer": "adamw", "max_steps": STEPS, "checkpointer": None, "enable_default_callbacks": False},
    }
    accel.train(config, folder / str(pairs))
    last_step = json.loads((folder / str(pairs) / "steps.jsonl").read_text().splitlines()[-1])
    return (devices.peak_memory(devices.HOST) - idle) / MB, last_step["seconds"]


def compare(case, is_tiny):
    print(case)
    peaks = []
    with tempfile.TemporaryDirectory() as scratch:
        for pairs in (AT_A_TIME, 32 if is_tiny else 256):
            run = partial(measure, Path(scratch), pairs, case, is_tiny)
            [(peak, seconds)] = run_distributed(run, 1, time_limit=1800, device="cpu")
            peaks.append(peak)
            share = f"{peak / peaks[0]:.2f}x"
            print(f"  a step of {pairs:>3}{peak:>8,.0f} MB  {share}{seconds / pairs * 1e3:>8.1f} ms a pair", flush=True)


def main():
    command = parse_command(__doc__, ["resident", "held"])
    tokens = " and ".join(str(words + 2) for words in WORDS_IN.values())
    print(f"{MODEL}, pairs of {tokens} tokens, {AT_A_TIME} at a time, AdamW, one process")
    for case in command.cases:
        compare(case, command.tiny)


if __name__ == "__main__":
    main()
