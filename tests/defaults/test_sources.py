"""What comes with weights is adopted where the config is silent, and refused where it contradicts."""

import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import accel
from accel.run.evaluate import evaluate
from tests.defaults.support import (
    CHATS,
    LABELLED,
    LEARNING,
    PAIRS,
    PREFERENCES,
    TEMPLATE,
    TEXTS,
    VOCABULARY,
    chat,
    chat_loss,
    figures,
    on,
    predictions,
    save_base,
    text,
    tokenizer,
    tuning,
)

EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
VARIANTS = {
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("llama", {"use_dora": True}),
    "transposed_dora": ("gpt2", {"use_dora": True}),
    "patterns": ("llama", {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"layers\.1\..*": 2}}),
    "whole_modules": ("llama", {"modules_to_save": ["lm_head", "input_layernorm"]}),
    "experts": ("mixtral", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    "transposed_experts": ("gpt_oss", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
}


def trained_adapter(model, **options):
    torch.manual_seed(1)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
    )
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained("adapter")
    return adapted.eval()


def descend(model, steps=3):
    optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.3)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := chat_loss(model)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_peft_adapter_trains_on_as_in_peft_and_exports_both_ways(variant, cli):
    model_type, options = VARIANTS[variant]
    adapted = trained_adapter(save_base(model_type), **options)
    config = tuning("causal_lm", CHATS, model={"dropout": 0}, initial_weights="adapter", **LEARNING)
    layout = on("torch_fsdp") if variant in ("dora", "experts") else {}
    figures(config | layout, overrides={"trainer.max_steps": 1})
    shutil.rmtree("adapter")  # the run has kept its settings
    assert figures(config, recover=True)[:3] == pytest.approx(descend(adapted), rel=2e-5)

    assert cli("consolidate", "run", "--output", "merged")[0] == 0
    assert cli("consolidate", "run", "--output", "again", "--adapter")[0] == 0
    again = peft.PeftModel.from_pretrained(hf.AutoModelForCausalLM.from_pretrained("base"), "again")
    for exported in (hf.AutoModelForCausalLM.from_pretrained("merged"), again):
        assert chat_loss(exported).item() == pytest.approx(chat_loss(adapted).item(), rel=2e-5)


@pytest.mark.parametrize("options", [{"use_dora": True}, {"target_parameters": EXPERTS}], ids=["dora", "experts"])
def test_preferences_start_at_log_2_from_any_adapter(options):
    save_base("mixtral", attention_dropout=0.5)
    accel.train(tuning("causal_lm", CHATS, model={"lora": {"r": 2, **options}}, **LEARNING), "first")
    gently = {"optimizer": {"type": "sgd", "lr": 0.003}, "max_steps": 2}
    config = tuning("preference", PREFERENCES, model={"lora": {}}, initial_weights="first", **gently)
    first, second, *_ = figures(config)
    assert first == pytest.approx(math.log(2)) and second < first - 1e-4


@pytest.mark.parametrize(
    ("theirs", "lora", "message"),
    [
        ({}, {"alpha": 9}, "alpha: is 9, but .* with 5"),
        ({"use_rslora": True}, {"use_rslora": False}, "use_rslora"),
        ({}, {"target_modules": ["q_proj"]}, "has no place"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "which the model ties"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_an_adapter_is_not_applied_in_another_way(theirs, lora, message):
    trained_adapter(save_base(tie_word_embeddings=True), **theirs)
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(tuning("causal_lm", CHATS, model={"lora": lora}, initial_weights="adapter"), "run")


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama4_text", {"intermediate_size_mlp": 24, "attention_chunk_size": 64}),
        ("phimoe", {"router_jitter_noise": 0.0}),
        ("mamba", {"state_size": 4}),
        ("mamba2", {"state_size": 4, "num_heads": 4, "n_groups": 1, "chunk_size": 8}),
    ],
)
def test_every_default_target_of_an_unusual_model_trains(model_type, options):
    save_base(model_type, **options)
    accel.train(tuning("causal_lm", CHATS, model={"lora": {"r": 2}}, **LEARNING), "run")
    ups = [weight for name, weight in accel.load("run").named_parameters() if "lora_B" in name]
    assert ups and all(weight.any() for weight in ups)


@pytest.mark.parametrize("cause", ["added", "not in the template", "decayed", "learnt"])
def test_lora_trains_the_embeddings_only_for_tokens_that_the_base_never_learnt(cause):
    model = save_base(vocab_size=48)
    (larger := tokenizer(template=TEMPLATE.replace("</s>", "<end>"))).add_tokens(["<end>"], special_tokens=True)
    reader = {}
    if cause == "added":
        larger.save_pretrained("larger")
        reader = {"tokenizer": {"type": "huggingface", "model_name": "./larger"}}
    elif cause == "not in the template":
        reader = {"chat_template": larger.chat_template}
        larger.chat_template = TEMPLATE
    elif cause == "decayed":
        model.get_input_embeddings().weight.data[40] = 0
        model.save_pretrained("base")
    if cause != "added":
        larger.save_pretrained("base")
    accel.train(tuning("causal_lm", CHATS, reader, {"lora": {"r": 2}}, **LEARNING), "run")
    assert torch.equal(accel.load("run").pretrained.lm_head.weight[40], model.lm_head.weight[40]) == (cause == "learnt")


@pytest.mark.parametrize("vocabulary", [[*VOCABULARY[:6], *VOCABULARY[:5:-1]], [*VOCABULARY[:6], *"abcdefghijkl"]])
def test_a_tokenizer_that_numbers_otherwise_is_refused(vocabulary):
    save_base()
    tokenizer(vocabulary).save_pretrained("other")
    other = {"tokenizer": {"type": "huggingface", "model_name": "./other"}}
    with pytest.raises(accel.ConfigurationError, match="numbers its tokens otherwise"):
        accel.train(tuning("causal_lm", CHATS, other), "run")
    accel.train(tuning("causal_lm", CHATS, other, {"pretrained": False}), "first")
    with pytest.raises(accel.ConfigurationError, match="numbers its tokens otherwise"):
        accel.train(tuning("causal_lm", CHATS, initial_weights="first"), "run")


def test_a_run_goes_on_in_the_template_of_its_initial_weights(cli):
    save_base()
    Path("own.jinja").write_text("t7 " + TEMPLATE)
    accel.train(tuning("causal_lm", CHATS, {"chat_template": "own.jinja"}, **LEARNING), "first")
    Path("own.jinja").unlink()
    accel.train(tuning("preference", PREFERENCES, initial_weights="first"), "run")
    assert cli("consolidate", "run", "--output", "export")[0] == 0
    assert hf.AutoTokenizer.from_pretrained("export").chat_template.strip() == "t7 " + TEMPLATE
    # Its rate was 0, so as a language model it is the first run.
    assert evaluate("run", "causal_lm.jsonl") == pytest.approx(evaluate("first", "causal_lm.jsonl"))


@pytest.mark.parametrize("source", ["first", "export", "model_name"])
def test_classes_keep_their_meaning(source, cli):
    save_base("bert", hf.AutoModelForMaskedLM)
    accel.train(tuning("sequence_classification", LABELLED, {"labels": ["y", "x"]}, **LEARNING), "first")
    cli("consolidate", "first", "--output", "export")
    start = {"model.model_name": "./export"} if source == "model_name" else {"trainer.initial_weights": source}
    accel.train(tuning("sequence_classification", LABELLED), "run", start)
    assert predictions("run", "sequence_classification.jsonl") == predictions("first", "sequence_classification.jsonl")
    with pytest.raises(accel.ConfigurationError, match=r"in the order \['y', 'x'\]"):
        accel.train(tuning("sequence_classification", LABELLED, {"labels": ["x", "y"]}), "other", start)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("pooling", "further"),
    [("cls", "dense"), ("lasttoken", "prompts"), (["mean", "max"], "unpooled prompts"), ("weightedmean", "lora")],
)
def test_a_sentence_transformer_keeps_its_vectors(pooling, further, cli):
    from sentence_transformers import SentenceTransformer, models

    save_base("bert", hf.AutoModel, max_position_embeddings=400)
    Path("base/chat_template.jinja").unlink()
    modules = [models.Transformer("base", max_seq_length=300), models.Pooling(16, pooling, "unpooled" not in further)]
    if further in ("dense", "lora"):
        modules += [models.Dense(16, 8), models.Normalize(), models.Dense(8, 5, bias=False), models.LayerNorm(5)]
    prompts = {"query": "t1 t2 ", "document": "t3 "} if "prompts" in further else None
    source = SentenceTransformer(modules=modules, prompts=prompts, device="cpu")
    source.save("whole")
    shutil.rmtree("base")
    Path("whole").rename("base")

    records = [*PAIRS[:3], {"source": text(350), "target": text(200)}]
    queries = F.normalize(source.encode_query([row["source"] for row in records], convert_to_tensor=True))
    documents = F.normalize(source.encode_document([row["target"] for row in records], convert_to_tensor=True))
    model = {"dropout": 0, "lora": {"r": 2} if further == "lora" else None}
    loss = figures(tuning("embedding", records, model=model, optimizer={"type": "sgd", "lr": 0.01}))[0]
    assert loss == pytest.approx(F.cross_entropy(queries @ documents.T / 0.05, torch.arange(4)).item(), rel=1e-4)

    assert cli("consolidate", "run", "--output", "export")[0] == 0
    exported = SentenceTransformer("export", device="cpu").encode_query([row["source"] for row in records])
    trained = torch.tensor([line["prediction"] for line in predictions("run", "embedding.jsonl")])
    torch.testing.assert_close(torch.tensor(exported), trained, atol=1e-5, rtol=0)
    assert not torch.allclose(trained, queries, atol=1e-4)


def test_a_module_that_cant_be_computed_is_refused():
    save_base("bert", hf.AutoModel)
    kinds = {"": "Transformer", "1_CNN": "CNN"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds.items()]
    Path("base/modules.json").write_text(json.dumps(modules))
    with pytest.raises(accel.ConfigurationError, match=r"CNN.*`pooling`"):
        accel.train(tuning("embedding", PAIRS), "run")
    accel.train(tuning("embedding", PAIRS, model={"pooling": "mean"}), "run")


@pytest.mark.filterwarnings("ignore")
def test_texts_that_sentence_transformers_would_template_are_refused_or_exported_plain(cli):
    from sentence_transformers import SentenceTransformer

    save_base("bert", hf.AutoModel)
    SentenceTransformer("./base", device="cpu").save("whole")
    with pytest.raises(accel.ConfigurationError, match=r"chat template.*`pooling`"):
        accel.train(tuning("embedding", PAIRS, model={"model_name": "./whole"}), "refused")

    accel.train(tuning("embedding", PAIRS), "run")
    assert cli("consolidate", "run", "--output", "export")[0] == 0
    trained = torch.tensor([line["prediction"] for line in predictions("run", "embedding.jsonl")])
    exported = SentenceTransformer("export", device="cpu").encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(exported, trained, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("model_type", "task", "record", "tokens"),
    [
        ("roberta", "sequence_classification", {"text": text(700), "label": "x"}, 598),
        ("t5", "seq2seq", {"source": text(300), "target": text(200)}, 500),
        ("bloom", "causal_lm", chat("t1", text(1100)), 1106),
    ],
)
def test_a_text_is_cut_only_at_the_models_positions(model_type, task, record, tokens):
    auto = {"roberta": hf.AutoModelForMaskedLM, "t5": hf.AutoModelForSeq2SeqLM, "bloom": hf.AutoModelForCausalLM}
    options = {"roberta": {"max_position_embeddings": 600}, "t5": {"decoder_start_token_id": 0}}
    save_base(model_type, auto[model_type], **options.get(model_type, {}))
    accel.train(tuning(task, [record], {"labels": ["x", "y"]} if "label" in record else {}), "run")
    assert json.loads(Path("run/steps.jsonl").read_text())["tokens"] == tokens


def test_a_mixture_generates_after_training_with_its_balance(cli):
    model = save_base("mixtral")
    accel.train(tuning("causal_lm", [chat(TEXTS[0], "t1")], model={"config": {"output_router_logits": True}}), "run")
    prompt = torch.tensor([tokenizer()(f"<s> user {TEXTS[0]} </s> <s> assistant").input_ids])
    wanted = model.generate(prompt, max_new_tokens=5, do_sample=False)
    (line,) = predictions("run", "causal_lm.jsonl", max_new_tokens=5)
    assert line["prediction"].split() == tokenizer().decode(wanted[0, prompt.shape[1] :]).removesuffix("</s>").split()
    cli("consolidate", "run", "--output", "export")
    assert torch.equal(hf.AutoModelForCausalLM.from_pretrained("export").generate(prompt, max_new_tokens=5), wanted)
