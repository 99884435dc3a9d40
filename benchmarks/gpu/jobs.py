"""The jobs that are estimated on the CUDA stand-in and measured on a GPU: published shapes, on random tokens."""

import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

import accel
from accel.data.collation import IGNORED_LABEL

LORA = {"r": 16, "alpha": 32}
RATE = 1e-5
MAX_NORM = 1.0


def _decoder(kind, words, width, inner, layers, heads, groups, **more):
    sizes = {"vocab_size": words, "hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": groups, "max_position_embeddings": 32768}
    return {"model_type": kind, "dtype": "bfloat16", "use_cache": False, **sizes, **more}


SMOLLM_135M = _decoder("llama", 49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)
QWEN_500M = _decoder("qwen2", 151936, 896, 4864, 24, 14, 2, tie_word_embeddings=True)
LLAMA_1B = _decoder("llama", 32000, 2048, 5632, 22, 32, 4)
SMOLLM_2B = _decoder("llama", 49152, 2048, 8192, 24, 32, 32, tie_word_embeddings=True)
GEMMA_2B = _decoder("gemma2", 256000, 2304, 9216, 26, 8, 4)
LLAMA_8B = _decoder("llama", 128256, 4096, 14336, 32, 32, 8)
LLAMA_70B = _decoder("llama", 128256, 8192, 28672, 80, 64, 8)
_QWEN_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
QWEN_30B = _decoder("qwen3_moe", 151936, 2048, 6144, 48, 32, 4, moe_intermediate_size=768, **_QWEN_EXPERTS)
QWEN_235B = _decoder("qwen3_moe", 151936, 4096, 12288, 94, 64, 4, moe_intermediate_size=1536, **_QWEN_EXPERTS)
# OLMoE's blocks, half as many.
MIXTURE_3B = _decoder("olmoe", 50304, 2048, 1024, 8, 16, 16, num_experts=64, num_experts_per_tok=8, eos_token_id=2)
BERT = {"model_type": "bert", "vocab_size": 30522}
TOY = _decoder("llama", 128, 32, 64, 2, 2, 1)


@dataclass(frozen=True)
class Job:
    name: str
    architecture: dict = field(hash=False)
    step_rows: int
    length: int
    """Of every row; or, if they are ragged, the median of a question and of an answer. For GRPO, of a prompt."""
    is_ragged: bool = False
    system_tokens: int = 0
    task: str = "causal_lm"
    has_lora: bool = False
    samples: int = 8
    new_tokens: int = 0
    """For GRPO, where `step_rows` counts prompts."""
    max_tokens: int | None = None
    peer_rows: int = 4
    """In a microbatch of the plain loop or TRL. accel chooses its own."""
    warm_up_steps: int = 3
    timed_steps: int = 8

    def config(self):
        return transformers.AutoConfig.for_model(**self.architecture)

    @cached_property
    def rows(self):
        """Each is a list of (prompt, answer): two for a pair, and else one. Ragged lengths are log-normal."""
        generator = np.random.RandomState(0)

        def draw(count):
            return generator.randint(3, self.architecture["vocab_size"], count).tolist()

        def ragged():
            return draw(int(np.clip(generator.lognormal(np.log(self.length), 0.8), 2, 8 * self.length)))

        system = draw(self.system_tokens)
        count = self.step_rows * (self.warm_up_steps + self.timed_steps)
        if self.task == "grpo":
            return [[(system + (ragged() if self.is_ragged else draw(self.length)), [])] for _ in range(count)]
        if not self.is_ragged:
            return [[(system + draw(1), draw(self.length))] for _ in range(count)]
        prompts = [system + ragged() for _ in range(count)]
        return [[(prompt, ragged()) for _ in range(1 + (self.task == "preference"))] for prompt in prompts]

    def steps(self):
        return [self.rows[start : start + self.step_rows] for start in range(0, len(self.rows), self.step_rows)]

    def timed_lengths(self):
        """All tokens count, shared or not."""
        timed = self.rows[self.step_rows * self.warm_up_steps :]
        if self.task == "grpo":  # a random model hardly ever stops early
            return [len(prompt) + self.new_tokens for ((prompt, _),) in timed for _ in range(self.samples)]
        return [len(prompt) + len(answer) for row in timed for prompt, answer in row]

    def tokenizer(self):
        """Each word is its own id in digits. The machine may have no network."""
        special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
        words = [*special.values(), *map(str, range(len(special), self.architecture["vocab_size"]))]
        core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
        core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
        return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special)

    def prompts(self):
        return [{"prompt": " ".join(map(str, prompt))} for ((prompt, _),) in self.rows]

    def as_config(self, folder, device, backend="torch", **trainer):
        """All that a GPU has a default for is left unset."""
        self.config().save_pretrained(folder)
        model = {"type": "huggingface", "model_name": str(folder), "pretrained": False, "task": self.task}
        RUNNING[self.name] = self
        steps = self.warm_up_steps + self.timed_steps
        reader, path = {"type": "benchmark_job", "name": self.name}, Path(folder, "config.json")
        if self.task == "grpo":
            model |= {"rewards": {"place_in_group": 1}, "num_generations": self.samples}
            model |= {"max_new_tokens": self.new_tokens}
            self.tokenizer().save_pretrained(folder)
            reader = {"type": "prompts", "tokenizer": {"type": "huggingface", "model_name": str(folder)}}
            path = Path(folder, "prompts.jsonl")
            path.write_text("".join(json.dumps(record) + "\n" for record in self.prompts()))
        return {
            "dataset_reader": reader,
            "train_data_path": str(path),
            "model": model | {"lora": LORA if self.has_lora else None},
            "data_loader": {"global_batch_size": self.step_rows, "max_tokens": self.max_tokens, "quiet": True},
            "trainer": {
                "optimizer": {"type": "adamw", "lr": RATE},
                "grad_norm": MAX_NORM,
                "max_steps": steps,
                "enable_default_callbacks": False,
                **trainer,
            },
            "distributed": {"device": device.type, "ddp_accelerator": backend},
        }


RUNNING = {}


@accel.reward("place_in_group")
def place_in_group(completions, **unused):
    """No two samples tie, whatever their tokens, so accel can skip no group."""
    return [float(place) for place in range(len(completions))]


@accel.DatasetReader.register("benchmark_job", exist_ok=True)
class JobReader(accel.DatasetReader):
    def __init__(self, name: str):
        super().__init__()
        self.job = RUNNING[name]
        self.sides = ("chosen_", "rejected_") if self.job.task == "preference" else ("",)

    def read(self, path):
        for row in self.job.rows:
            instance = {}
            for side, (prompt, answer) in zip(self.sides, row, strict=True):
                instance[f"{side}tokens"] = torch.tensor(prompt + answer[:-1])
                instance[f"{side}labels"] = torch.tensor([IGNORED_LABEL] * (len(prompt) - 1) + answer)
            if self.job.task == "sequence_classification":
                tokens = instance["tokens"][:512]
                instance = {"tokens": tokens, "mask": torch.ones_like(tokens), "labels": tokens[0] % 2}
            yield instance

    def length(self, instance):
        return sum(len(instance[f"{side}tokens"]) for side in self.sides)


EQUAL_ROWS = Job("1.1B, 4 rows of 2,048", LLAMA_1B, 4, 2048)
CHATS = Job("1.1B, 64 chats", LLAMA_1B, 64, 96, is_ragged=True, system_tokens=16, peer_rows=16)
LONG_PROMPT = replace(CHATS, name="1.1B, 64 chats, a prompt of 256", system_tokens=256)
LORA_CHATS = replace(CHATS, name="1.1B, 64 chats, LoRA", has_lora=True)
PAIRS = replace(CHATS, name="1.1B, 32 pairs, DPO", task="preference", step_rows=32, peer_rows=8)
MANY_WORDS = Job("0.5B with 152k words, 4 rows of 2,048", QWEN_500M, 4, 2048)
GRPO = Job("1.7B, GRPO, 16 prompts of 256, 8 samples of 128", SMOLLM_2B, 16, 256, task="grpo", new_tokens=128)
GRPO = replace(GRPO, peer_rows=32, warm_up_steps=2, timed_steps=3)

SPEED = [EQUAL_ROWS, MANY_WORDS, CHATS, LONG_PROMPT, LORA_CHATS, PAIRS, GRPO]

MEMORY = [
    Job("135M, 128 rows of 2,048", SMOLLM_135M, 128, 2048),
    Job("135M, 16 chats, LoRA", SMOLLM_135M, 16, 64, is_ragged=True, system_tokens=24, has_lora=True),
    Job("0.5B with 152k words, 64 rows of 2,048", QWEN_500M, 64, 2048),
    CHATS,
    Job("1.1B, 8 rows of 16,384", LLAMA_1B, 8, 16384),
    replace(PAIRS, name="1.1B, 256 pairs, DPO", step_rows=256),
    Job("1.7B, 256 short chats, a prompt of 2,000", SMOLLM_2B, 256, 20, is_ragged=True, system_tokens=2000),
    GRPO,
    replace(GRPO, name="1.7B, GRPO, 64 ragged prompts, 8 samples of 256", step_rows=64, is_ragged=True, new_tokens=256),
    Job("Gemma 2 2B, 32 long chats, LoRA", GEMMA_2B, 32, 500, is_ragged=True, has_lora=True),
    Job("8B, 16 rows of 4,096, LoRA", LLAMA_8B, 16, 4096, has_lora=True),
    Job("8B, 2 rows of 32,768, LoRA", LLAMA_8B, 2, 32768, has_lora=True),
    replace(PAIRS, name="8B, 64 pairs, DPO, LoRA", architecture=LLAMA_8B, step_rows=64, has_lora=True),
    Job("a mixture of 3.6B, 32 rows of 2,048", MIXTURE_3B, 32, 2048),
    Job("a mixture of 3.6B, 256 chats, LoRA", MIXTURE_3B, 256, 96, is_ragged=True, has_lora=True),
    Job("BERT, 2,048 ragged rows", BERT, 2048, 48, is_ragged=True, task="sequence_classification"),
]


def as_toy(job):
    """For trying the benchmark itself on a CPU."""
    sizes = {"step_rows": 4, "length": 8, "peer_rows": 2, "new_tokens": 4, "warm_up_steps": 1, "timed_steps": 1}
    return replace(job, name=f"a toy of {job.name}", architecture=TOY, system_tokens=min(job.system_tokens, 8), **sizes)
