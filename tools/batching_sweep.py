"""Take one step on every architecture that transformers can build tiny: with all rows at once, and a row at a time.

    python -m tools.batching_sweep [--task TASK] [--only REGEX]

The first has accel's defaults and the architecture's own dropout. The second packs nothing and probes nothing. It exits
with 1 if any two updates differ, or a run fails otherwise than by a refusal.
"""

import argparse
import copy
import dataclasses
import inspect
import logging
import re
import signal
import sys
import tempfile
import warnings
from collections import Counter

import torch
import transformers

import accel
from accel.models.huggingface.tasks import TASKS
from tests.models.architectures import Architecture, tiny_options

MOST_PARAMETERS = 3_000_000
MOST_SECONDS = 120
TOLERANCE = 1e-3
"""Of the update's norm. Padding that leaks moves it by percents, and rounding by 1e-6 to 1e-4."""

# Latent attention, routers in groups and state-space mixers have sizes of their own.
_FURTHER = {
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "v_head_dim"], 8),
    **dict.fromkeys(["qk_rope_head_dim", "qk_nope_head_dim", "state_size", "mamba_d_state", "ssm_state_size"], 4),
    **dict.fromkeys(["n_group", "topk_group", "n_groups", "mamba_n_groups"], 1),
    **dict.fromkeys(["chunk_size", "mamba_chunk_size", "mamba_n_heads", "mamba_num_heads"], 4),
    **dict.fromkeys(["mamba_d_head", "mamba_head_dim", "linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "depth", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["vocab_size_per_layer_input", "src_vocab_size", "tgt_vocab_size", "entity_vocab_size"], 40),
    **dict.fromkeys(["shape_vocab_size", "pronunciation_vocab_size", "encoder_hash_byte_group_vocab"], 40),
    **dict.fromkeys(["expert_ffn_hidden_size", "ffn_hidden_size", "mamba_d_ssm", "lru_width", "d_latents"], 16),
    "patch_size": 4,
    "image_size": 8,
}
# A hybrid needs a layer of each kind, and some configs have no default that works.
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_OWN = {
    **{name: {"decoder_start_token_id": 2} for name in ("t5", "longt5", "switch_transformers")},
    **dict.fromkeys(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text", "granitemoehybrid"], _HYBRID),
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 16, "ffn_hidden_size": 16},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 4},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "lilt": {"hidden_size": 24},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"head_dim": 24},
    "moshi": {"audio_vocab_size": 40},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "xlstm": {"hidden_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


class Rows(accel.DatasetReader):
    def __init__(self, architecture):
        super().__init__()
        self.architecture = architecture

    def read(self, path):
        task = self.architecture.task
        rows = dataclasses.replace(self.architecture, task=_STANDS_FOR.get(task, task)).rows()
        # In a full circle of preferences, the gradients would cancel.
        for row, other in zip(rows, [*rows[1:], rows[1]], strict=True):
            if task in ("preference", "reward"):
                sides = {"chosen": row, "rejected": other}
                pair = {f"{side}_{key}": value for side, fields in sides.items() for key, value in fields.items()}
                yield {field: pair[field] for field in TASKS[task].fields}
            elif task == "embedding":
                yield {key: row[key] for key in ("tokens", "mask")} | {
                    f"target_{key}": other[key] for key in ("tokens", "mask")
                }
            else:
                yield row


_STANDS_FOR = {"preference": "causal_lm", "embedding": "regression", "reranking": "regression", "reward": "regression"}
# The others need a teacher or rewards, and run the architectures of `causal_lm`.
SWEPT = [task for task in TASKS if task not in ("distillation", "grpo")]


def tiny(config_class):
    known = {entry.name for entry in dataclasses.fields(config_class)}
    options = tiny_options(config_class.model_type) if config_class.model_type in transformers.CONFIG_MAPPING else {}
    options |= {key: value for key, value in _FURTHER.items() if key in known}
    if "kv_lora_rank" in known:
        options.pop("head_dim", None)
    for name, part in config_class.sub_configs.items():
        if part is not transformers.AutoConfig:
            options[name] = tiny(part)
        elif (default := getattr(config_class(), name)) is not None:
            options[name] = tiny(type(default)) | {"model_type": default.model_type}
    return options | copy.deepcopy(_OWN.get(config_class.model_type, {}))


def tiny_config(model_type, task):
    """`None` unless transformers itself can run the architecture at this size."""
    try:
        config_class = transformers.CONFIG_MAPPING[model_type]
        config = config_class(**tiny(config_class), num_labels=1 if task == "regression" else 3)
        objective = TASKS[task]()
        if task == "embedding" and not objective.suits(config):
            return None
        auto = getattr(transformers, objective.auto_class)
        with torch.device("meta"):
            if auto.from_config(config).num_parameters() > MOST_PARAMETERS:
                return None
        tokens = torch.tensor([[0, 5, 6, 7, 2]])
        further = {"labels": tokens} if task == "seq2seq" else {}
        is_encoder = task == "embedding" and config.is_encoder_decoder
        model = auto.from_config(config).eval()
        if "use_cache" in inspect.signature(model.forward).parameters:
            further["use_cache"] = False
        output = (model.encoder if is_encoder else model)(
            input_ids=tokens, attention_mask=torch.ones_like(tokens), **further
        )
        return config if output[0].isfinite().all() else None
    except Exception:
        return None


def update(folder, architecture, is_reference):
    torch.manual_seed(0)
    reader = Rows(architecture)
    section = {"type": "huggingface", "model_name": folder, "task": architecture.task, "pretrained": False}
    model = accel.Model.from_config(section | ({"packing": False} if is_reference else {}), dataset_reader=reader)
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().clone()
    loading = accel.LoaderSettings(global_batch_size=4, batch_size=1 if is_reference else 4, balance=False)
    settings = {"optimizer": {"type": "sgd", "lr": 1}, "max_steps": 1, "checkpointer": None}
    settings |= {"enable_default_callbacks": False, "whole_step_statistics": not is_reference}
    loader = accel.DataLoader(reader, __file__, loading)
    accel.GradientDescentTrainer(
        model, loader, f"{folder}/{is_reference}", accel.TrainerSettings.from_config(settings)
    ).train()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach() - before, loader.alone_above == 0


def judge(model_type, task):
    """Return the verdict, and what there is to say of it."""
    if (config := tiny_config(model_type, task)) is None:
        return "not built", ""
    with tempfile.TemporaryDirectory() as folder:
        try:
            config.save_pretrained(folder)
            type(config).from_pretrained(folder)
        except Exception:
            return "not built", ""
        try:
            together, is_alone = update(folder, Architecture(model_type, task), is_reference=False)
            one_by_one, _ = update(folder, Architecture(model_type, task), is_reference=True)
        except accel.ConfigurationError as error:
            return "refused", str(error).replace(folder, "it")
        except Exception as error:
            return "FAILED", f"{type(error).__name__}: {error}"
    difference = float((together - one_by_one).norm() / one_by_one.norm())
    if not difference <= TOLERANCE:
        return "DIFFERENT", f"{difference:.1e}"
    return "equal, with each row alone" if is_alone else "equal", ""


def _out_of_time(*unused):
    raise TimeoutError(f"it takes more than {MOST_SECONDS} seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--task", action="append", choices=SWEPT)
    parser.add_argument("--only", default=".*", help="a regular expression for the model types")
    arguments = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, _out_of_time)

    verdicts = Counter()
    for task in arguments.task or SWEPT:
        counts = Counter()
        classes = getattr(transformers, TASKS[task].auto_class)._model_mapping._model_mapping
        for model_type in filter(re.compile(arguments.only).fullmatch, classes):
            signal.alarm(MOST_SECONDS)
            verdict, details = judge(model_type, task)
            counts[verdict] += 1
            if verdict not in ("equal", "not built"):
                print(f"{task} {model_type}: {verdict} {' '.join(details.split())[:200]}", flush=True)
        print(f"{task}: {dict(sorted(counts.items()))}", flush=True)
        verdicts += counts
    sys.exit(int(bool(verdicts["FAILED"] or verdicts["DIFFERENT"])))


if __name__ == "__main__":
    main()
