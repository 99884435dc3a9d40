"""Distillation, against plain loops on whole logits. The conformance suite has more layouts."""

import json
import math
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.kernels import chunked_head
from accel.kernels.chunked_divergence import Divergence
from accel.parallel.head import Logits, sum_divergences
from tests.groups import RankGroup
from tests.models import taught
from tests.models.taught import LORA, PAIRS, WORDS, chat_of, config_of, lines_of, save_model
from tests.models.test_reward import reward_on
from tests.support import TWO_RANK_LAYOUTS, logged, weights

CHATS = [{"messages": chat_of(pair)} for pair in PAIRS]
# It is wider and deeper, has more rows than tokens, scales its embeddings, and caps its logits.
GEMMA = {"hidden_size": 24, "num_hidden_layers": 3, "head_dim": 8, "vocab_size": 40, "final_logit_softcapping": 3.0}
GEMMA |= {"attn_logit_softcapping": None}
on_two = RankGroup(2)


def divergences(ours, theirs, divergence="forward_kl", temperature=1, **unused):
    words = min(ours.shape[-1], theirs.shape[-1])
    student, teacher = ((logits[:, :words] / temperature).log_softmax(-1) for logits in (ours, theirs))
    pair = (student, teacher) if divergence == "forward_kl" else (teacher, student)
    return F.kl_div(*pair, reduction="none", log_target=True).sum(-1)


def distil(folder, student=None, teacher=None, trainer=None, **model):
    student = save_model(folder / "student", **student or {})
    teacher = save_model(folder / "teacher", seed=1, **teacher or {"model_type": "gemma2", **GEMMA})
    return config_of(
        folder, "chat", student, {"task": "distillation", "teacher": teacher, **model}, CHATS, **trainer or {}
    )


def plain_models(config):
    student, teacher = (
        hf.AutoModelForCausalLM.from_pretrained(config["model"][key]) for key in ("model_name", "teacher")
    )
    if config["model"].get("frozen_dtype"):
        for weight in teacher.parameters():
            weight.data = weight.data.bfloat16().float()
    if config["model"].get("lora"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear"), student)
        first = taught.build(config)[1].pretrained.state_dict()
        student.load_state_dict({key: first[key] for key in first if "lora_A" in key}, strict=False)
    return student, teacher.requires_grad_(False)


def at_answer(model, record):
    question, answer = (message["content"].split() for message in record["messages"])
    tokens = [WORDS.index(word) for word in ("<user>", *question, "<end>", ".", "<assistant>", *answer)]
    return model(torch.tensor([tokens])).logits[0, -len(answer) - 1 :]


def assert_as_plain_loop(config, run):
    student, teacher = plain_models(config)

    def losses_of(record):
        return divergences(at_answer(student, record), at_answer(teacher, record), **config["model"])

    taught.assert_as_plain_loop(run, weights(run), student, losses_of, CHATS)
    return student, teacher


# The chunked head.


@pytest.mark.parametrize("divergence", ["forward_kl", "reverse_kl"])
@pytest.mark.parametrize(("temperature", "words"), [(1.0, 11), (2.5, 8)])
def test_chunks_give_the_sums_and_gradients_of_whole_logits(monkeypatch, divergence, temperature, words):
    monkeypatch.setattr(chunked_head, "_FEWEST_TOKENS_ON_HOST", 3)
    monkeypatch.setattr(chunked_head, "_LOGITS_ON_HOST", 1)
    torch.manual_seed(0)
    shapes = [(10, 4), (11, 4), (11,), (10, 2), (11, 2)]
    hidden, weight, bias, down, up = factors = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    teacher = Logits(torch.randn(10, 6).double(), torch.randn(11, 6).double(), scale=2.0)
    labels = torch.tensor([1, -100, 10, 0, 3, 3, -100, 7, 2, 5])
    settings = Divergence(temperature, divergence == "reverse_kl", words)
    total, *others = sum_divergences(Logits(hidden, weight, bias, (down, up), 0.5, 3.0), teacher, labels, settings)

    ours = (3 * torch.tanh((hidden @ weight.T + bias + down @ up.T) * 0.5 / 3))[labels >= 0]
    theirs = (2 * teacher.hidden @ teacher.weight.T)[labels >= 0, :words]
    expected = divergences(ours, theirs, divergence, temperature).sum()
    torch.testing.assert_close(total, expected)
    torch.testing.assert_close(torch.autograd.grad(3 * total, factors), torch.autograd.grad(3 * expected, factors))
    nll = F.cross_entropy(ours, labels[labels >= 0], reduction="sum")
    assert [each.item() for each in others] == pytest.approx(
        [nll.item(), (ours[:, :words].argmax(1) == theirs.argmax(1)).sum().item()]
    )


def test_no_logits_are_made_outside_the_chunks(tmp_path):
    reader, model = taught.build(config := distil(tmp_path))
    batch = reader.collate(list(reader.read(config["train_data_path"])))
    model.settle_packing(batch)
    batch = model.pack_microbatch(batch)
    widths = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            result = operation(*args, **kwargs or {})
            widths.update(result.shape[-1:] if torch.is_tensor(result) else ())
            return result

    with Watch():
        model(**batch)["loss"].backward()
    assert GEMMA["hidden_size"] in widths and not widths & {len(WORDS), GEMMA["vocab_size"]}


# Training.


@pytest.mark.parametrize(
    "options",
    [
        {"packing": False, "divergence": "reverse_kl", "temperature": 2},
        {"lora": LORA, "teacher": {"model_type": "gpt2"}},  # whose dropout would show
        {"student": {"vocab_size": 32}, "teacher": {"model_type": "bloom"}, "divergence": "reverse_kl"},
    ],
    ids=["whole logits", "lora", "a teacher that can't be packed"],
)
def test_one_process_trains_as_a_plain_loop(tmp_path, options):
    config = distil(tmp_path, **options)
    taught.train_on("torch", config, tmp_path / "run")
    assert_as_plain_loop(config, tmp_path / "run")


@pytest.mark.slow
@on_two.tests({name: {"backend": backend} for name, backend in TWO_RANK_LAYOUTS.items() if name != "torch"})
def test_a_run_goes_on_on_another_layout_as_a_plain_loop(job, folder, backend):
    options = {"divergence": "reverse_kl", "temperature": 1.5, "frozen_dtype": "bfloat16"}
    config = distil(folder, student={"tie_word_embeddings": True}, **options)
    taught.train_on("torch", config, folder / "run", max_steps=1)
    taught.train_on(backend, config, folder / "run")
    assert_as_plain_loop(config, folder / "run")


@pytest.mark.slow
@on_two.tests({name: {"backend": TWO_RANK_LAYOUTS[name]} for name in ("pipeline", "mesh")})
def test_a_reward_model_with_lora_trains_as_a_plain_loop(job, folder, backend):
    reward_on(job, folder, backend, LORA)


@pytest.mark.slow
@on_two.tests({name: {"backend": TWO_RANK_LAYOUTS[name]} for name in ("torch_fsdp", "pipeline", "mesh")})
def test_on_policy_trains_on_its_own_samples_as_a_plain_loop(job, folder, backend):
    config = distil(folder, on_policy=True, divergence="reverse_kl", temperature=0.8, max_new_tokens=5, samples_every=1)
    config["dataset_reader"]["type"] = "prompts"
    taught.train_on(backend, config, folder / "run")
    samples = lines_of(folder / "run" / "samples.jsonl")
    assert len(samples) == len(CHATS) and len({line["completion"] for line in samples}) > 3
    student, teacher = plain_models(config)

    def losses_of(line):
        tokens = torch.tensor([line["prompt_ids"] + line["completion_ids"][:-1]])
        both = (model(tokens).logits[0, -len(line["completion_ids"]) :] for model in (student, teacher))
        return divergences(*both, **config["model"])

    taught.assert_as_plain_loop(folder / "run", weights(folder / "run"), student, losses_of, samples)
    assert all(0 < length <= 5 for length in logged(folder / "run", "completion_length"))


# The run, and what is refused.


def test_a_run_knows_its_teacher_by_digest_and_predicts_without_it(tmp_path, cli):
    config = distil(tmp_path)
    run, data = tmp_path / "run", config["train_data_path"]
    accel.train(config, run, {"trainer.max_steps": 1})

    original = (tmp_path / "teacher").rename(tmp_path / "moved")
    save_model(tmp_path / "teacher", "gemma2", seed=2, **GEMMA)
    with pytest.raises(accel.ConfigurationError, match=r"not the teacher that this run began with: model\.safetensors"):
        accel.train(config, run, recover=True)
    config["model"]["teacher"] = str(original)
    accel.train(config, run, recover=True)
    student, teacher = assert_as_plain_loop(config, run)
    assert not any(name.startswith("teacher.") for name in [*weights(run), *weights(run / "best.safetensors")])

    ours, theirs = (torch.cat([at_answer(model, chat) for chat in CHATS]).detach() for model in (student, teacher))
    metrics = accel.evaluate(run, data, {"model.teacher": str(original)})
    assert metrics["loss"] == pytest.approx(divergences(ours, theirs).mean().item(), abs=1e-5)
    assert metrics["agreement"] == pytest.approx((ours.argmax(1) == theirs[:, : len(WORDS)].argmax(1)).float().mean())

    shutil.rmtree(original)
    shutil.rmtree(tmp_path / "teacher")
    alone = accel.evaluate(run, data, {"model.teacher": False})
    assert math.exp(alone["loss"]) == pytest.approx(metrics["perplexity"], rel=1e-4)
    assert accel.predict(run, data, tmp_path / "answers.jsonl", max_new_tokens=2) == len(CHATS)
    assert not hasattr(accel.load(run), "teacher")
    assert cli("consolidate", run, "--output", tmp_path / "export")[0] == 0
    exported, report = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), student.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_dry_run_counts_the_teacher(tmp_path, cli):
    config = distil(tmp_path, teacher={"hidden_size": 32})
    (tmp_path / "config.json").write_text(json.dumps(config))
    status, out, err = cli("train", tmp_path / "config.json", "-s", tmp_path / "run", "--dry-run")
    assert status == 0, err
    assert f"{sum(model.num_parameters() for model in plain_models(config)):,}" in out


def test_what_could_not_teach_is_refused(tmp_path):
    config = distil(tmp_path, teacher={"hidden_size": 8})
    teacher = tmp_path / "teacher"

    def refusal(**model):
        with pytest.raises(accel.ConfigurationError) as caught:
            taught.build(config | {"model": config["model"] | model})
        return str(caught.value)

    assert "teacher: is required" in refusal(teacher=None)
    assert "`on_policy` needs the reader 'prompts'" in refusal(on_policy=True)
    assert "Set `on_policy: true`" in refusal(max_new_tokens=5)
    assert "teacher: there is no folder" in refusal(teacher=str(tmp_path / "nowhere"))

    hf.AutoModel.from_pretrained(teacher).save_pretrained(tmp_path / "body")
    assert "has no weights for lm_head.weight" in refusal(teacher=str(tmp_path / "body"))
    taught.save_tokenizer(teacher, [*WORDS[:-2], "t", "s"])  # the same size, and even the same tokens
    assert "another vocabulary than the student: the id 24 is 't' for it, and 's' for" in refusal()
    hf.AutoConfig.from_pretrained(teacher, vocab_size=30).save_pretrained(tmp_path / "body")  # without a tokenizer
    assert "it has 30 tokens, and the student 26" in refusal(teacher=str(tmp_path / "body"))
