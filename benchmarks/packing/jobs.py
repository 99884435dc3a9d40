"""The fine-tuning jobs, and the made-up conversations that they train on."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch.distributed as dist
import transformers

from accel.common.storage.paths import local_path
from accel.data.order import Position
from accel.run.config import Config
from benchmarks.harness import MAX_NORM, RATE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LORA = {"r": 16, "alpha": 32}
WARM_UP_STEPS = 2
"""Of very short rows. They make the optimizer's state and DDP's buckets."""

_MEDIAN_WORDS = 28
_SPREAD = 0.8
_MOST_WORDS = 250


@dataclass(frozen=True)
class Job:
    title: str
    task: str
    rows: int
    """In a step, over both ranks."""
    system_words: int
    more_prompt_words: int = 0
    has_lora: bool = False
    model_name: str = MODEL
    path: str = ""

    def with_lora(self):
        return replace(self, title=f"{self.title}, LoRA", has_lora=True)

    def written_to(self, path, steps):
        """Every rank writes the same records."""
        text = _Text()
        system = {"role": "system", "content": text.words(self.system_words)}
        records = [self._warm_up_record(text) for _ in range(WARM_UP_STEPS * self.rows)]
        records += [self._record(system, text) for _ in range(steps * self.rows)]
        Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
        return replace(self, path=str(path))

    def config(self, accelerator="torch"):
        tokenizer = {"type": "huggingface", "model_name": self.model_name}
        reader = "preferences" if self.task == "preference" else "chat"
        model = {"type": "huggingface", "model_name": self.model_name, "task": self.task}
        return {
            "dataset_reader": {"type": reader, "tokenizer": tokenizer, "sequence_length": 1024},
            "train_data_path": self.path,
            "model": model | {"lora": LORA if self.has_lora else None},
            "data_loader": {"global_batch_size": self.rows, "quiet": True},
            "trainer": {
                "optimizer": {"type": "adamw", "lr": RATE},
                "grad_norm": MAX_NORM,
                "enable_default_callbacks": False,
            },
            "distributed": {"ddp_accelerator": accelerator},
        }

    def steps(self):
        """Each step's examples, as accel's reader makes them."""
        experiment = Config.load(self.config()).parse()
        loader = experiment.training_loader(experiment.build_reader(), self.rows)
        return [[step.instance(row) for row in range(self.rows)] for step in loader.order.cycle(Position())]

    def _record(self, system, text):
        question = text.words(text.length() + self.more_prompt_words)
        return self._conversation(system, question, lambda: text.words(text.length()))

    def _warm_up_record(self, text):
        system = {"role": "system", "content": text.words(1)}
        return self._conversation(system, text.words(1), lambda: text.words(3))

    def _conversation(self, system, question, draw_answer):
        def answer():
            return [{"role": "assistant", "content": draw_answer()}]

        prompt = [system, {"role": "user", "content": question}]
        if self.task == "preference":
            return {"prompt": prompt, "chosen": answer(), "rejected": answer()}
        return {"messages": prompt + answer()}


class _Text:
    """Stretches of Python's documentation, with log-normal lengths as questions and answers have."""

    def __init__(self):
        self._words = re.findall(r"[A-Za-z]+", local_path("pydoc:train").read_text())
        self._generator = np.random.RandomState(0)

    def length(self):
        return int(np.clip(self._generator.lognormal(np.log(_MEDIAN_WORDS), _SPREAD), 2, _MOST_WORDS))

    def words(self, count):
        start = self._generator.randint(len(self._words) - count)
        return " ".join(self._words[start : start + count])


def save_small_model(folder, **sizes):
    """A Llama with random weights, beside the real model's tokenizer and its 49,152 words."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, **sizes)
    transformers.set_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_model(folder):
    """Collective. transformers saves on the first rank alone."""
    names = [save_small_model(folder / "model", **TINY)]
    dist.broadcast_object_list(names)
    return names[0]
