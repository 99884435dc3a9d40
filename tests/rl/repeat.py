"""A task that a tiny random Llama learns in seconds (repeat the prompt's last word four times, then stop), and GRPO as
a plain loop, one sample at a time.
"""

import copy
import itertools
import json
import random
import statistics

import tokenizers
import torch
import transformers

import accel
from tests.support import DEVICE, logged, placement, write_rows

WORDS = ["river", "stone", "lamp", "seven", "orange", "window", "paper", "garden"]
FILLERS = ["please", "now", "say", "again", "quietly"]
END = 1
ROOM = 8
RATE = 0.05


def make_tokenizer(template=None):
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<end>", "<unk>", *WORDS, *FILLERS])}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    specials = {"pad_token": "<pad>", "eos_token": "<end>", "unk_token": "<unk>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **specials)


def save_base(folder, kind=transformers.LlamaForCausalLM, template=None, **changes):
    torch.manual_seed(0)
    shape = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    shape |= {"pad_token_id": 0, "eos_token_id": END, "bos_token_id": None}
    kind(transformers.LlamaConfig(**shape | changes)).save_pretrained(folder)
    make_tokenizer(template).save_pretrained(folder)
    return folder


def make_records(count, longest=6):
    rng = random.Random(0)
    return [
        {"prompt": " ".join([*rng.choices(FILLERS, k=rng.randint(1, longest)), word]), "word": word}
        for word in rng.choices(WORDS, k=count)
    ]


RECORDS = make_records(9, longest=14)  # some are long enough to be computed once for all their samples


@accel.reward("repeats")
def repeats(completions, word, **unused):
    """From 0 to 1: the words that are right, up to four, over the length or four."""
    answers = [completion.split() for completion in completions]
    return [min(answer.count(wanted), 4) / max(len(answer), 4) for answer, wanted in zip(answers, word, strict=True)]


def make_config(base, folder, model=None, loader=None, backend=None, processes=1, records=RECORDS, **trainer):
    """Nine prompts in steps of three, with four samples each."""
    folder.mkdir(exist_ok=True)
    exact = {"use_amp": False, "compile": False, "matmul_precision": "highest"} if DEVICE == "cuda" else {}
    sampling = {"num_generations": 4, "max_new_tokens": ROOM, "samples_every": 1, "rewards": {"repeats": 1}}
    return {
        "dataset_reader": {"type": "prompts", "tokenizer": {"type": "huggingface", "model_name": str(base)}},
        "train_data_path": write_rows(folder / "prompts.jsonl", records),
        "model": {"type": "huggingface", "model_name": str(base), "task": "grpo", **sampling, **(model or {})},
        "data_loader": {"global_batch_size": 3, **(loader or {})},
        "trainer": {"optimizer": {"type": "sgd", "lr": RATE}, "num_epochs": 1, **exact, **trainer},
        "distributed": {"num_processes": processes, "ddp_accelerator": backend, **placement(processes)},
    }


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sampled_steps(run):
    """For each step, its groups; each is a list of the lines of one prompt's samples."""
    return [
        [list(group) for _, group in itertools.groupby(lines, lambda line: line["record"])]
        for _, lines in itertools.groupby(lines_of(run / "samples.jsonl"), lambda line: line["step"])
    ]


def log_softmax(model, line, temperature):
    prompt, completion = line["prompt_ids"], line["completion_ids"]
    logits = model(torch.tensor([prompt + completion[:-1]]), use_cache=False).logits[0, len(prompt) - 1 :]
    return (logits / temperature).log_softmax(-1)


def plain_loss(groups, policy, sampler, reference, options):
    def log_probs(model, line):
        values = log_softmax(model, line, options.get("temperature", 1))
        return values[range(len(values)), line["completion_ids"]]

    scaling, beta, low = options.get("scale_rewards", "group"), options.get("beta", 0), options.get("epsilon", 0.2)
    lines = [line for group in groups for line in group]
    kept = [line for line in lines if line["completion_ids"][-1] == END or "mask_truncated_completions" not in options]
    loss = sum(0 * weight.sum() for weight in policy.parameters())
    for line in kept:
        group = next(each for each in groups if line in each)
        known = [other["reward"] for other in group if other["reward"] is not None]
        pool = known if scaling == "group" else [other["reward"] for other in lines if other["reward"] is not None]
        spread = 1.0 if scaling == "none" or len(pool) < 2 else statistics.stdev(pool) + 1e-4
        advantage = 0.0 if line["reward"] is None else (line["reward"] - statistics.mean(known)) / spread

        own = log_probs(policy, line)
        ratio = (own - log_probs(sampler, line).detach()).exp()
        terms = -torch.minimum(
            ratio * advantage, ratio.clamp(1 - low, 1 + options.get("epsilon_high", low)) * advantage
        )
        gap = log_probs(reference, line).detach() - own
        terms = terms + beta * ratio * (gap.exp() - gap - 1)
        divisors = {
            "dapo": sum(len(other["completion_ids"]) for other in kept),
            "grpo": len(lines) * len(own),
            "dr_grpo": len(lines) * ROOM,
        }
        loss = loss + terms.sum() / divisors[options.get("loss_type", "dapo")]
    return loss


def assert_as_in_plain_loop(run, policy, options, optimizer=None):
    """Train `policy` on the run's own samples, and compare each step's loss, gradient norm and entropy."""
    reference = copy.deepcopy(policy)
    trained = [weight for weight in policy.parameters() if weight.requires_grad]
    optimizer = optimizer or torch.optim.SGD(trained, lr=RATE)
    expected = {"loss": [], "grad_norm": [], "entropy": []}
    for step, groups in enumerate(sampled_steps(run)):
        if step % options.get("num_iterations", 1) == 0:
            sampler = copy.deepcopy(policy).requires_grad_(False)
        loss = plain_loss(groups, policy, sampler, reference, options)
        optimizer.zero_grad()
        loss.backward()
        drawn = torch.cat([log_softmax(sampler, line, options.get("temperature", 1)) for g in groups for line in g])
        expected["loss"].append(loss.item())
        expected["grad_norm"].append(float(torch.nn.utils.clip_grad_norm_(trained, torch.inf)))
        expected["entropy"].append(float(-(drawn.exp() * drawn).sum(-1).mean()))
        optimizer.step()
    torch.testing.assert_close({key: logged(run, key) for key in expected}, expected, atol=1e-5, rtol=1e-5)
