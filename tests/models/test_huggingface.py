import csv
import json
from itertools import cycle

import pytest
import torch
import transformers as hf

import accel
from accel.parallel.state.deferred_init import DeferredShards
from tests.models.architectures import Architecture
from tests.support import BACKENDS, DEVICE, PARTITIONED, ROOT, logged, need_devices, on_ranks, weights

EXAMPLES = ROOT / "configs" / "huggingface"
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] the a film plot was is good great bad dull ##s . paris ann".split()  # noqa: SIM905
SIZES = {"vocab_size": len(WORDS), "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXTS = [
    f"{a} {b} was {c}" + " ." * len(c[3:])
    for a in ("the", "a")
    for b in ("film", "plots")
    for c in ("good", "great", "bad", "dull")
]
TASKS = {
    "causal_lm": ("gpt2", "AutoModelForCausalLM", "\n\n".join(TEXTS)),
    "masked_lm": ("bert", "AutoModelForMaskedLM", "\n\n".join(TEXTS)),
    "seq2seq": (
        "t5",
        "AutoModelForSeq2SeqLM",
        "source\ttarget\n" + "\n".join(f"{text}\t{text[-9:]}" for text in TEXTS),
    ),
    "sequence_classification": (
        "bert",
        "AutoModelForSequenceClassification",
        "text,label\n" + "\n".join(f"{text},{'g' in text}" for text in TEXTS),
    ),
    "regression": (
        "bert",
        "AutoModelForSequenceClassification",
        "first,second,score\n" + "\n".join(f"{text},{text[:8]},{len(text) / 10}" for text in TEXTS),
    ),
    "token_classification": (
        "bert",
        "AutoModelForTokenClassification",
        "\n".join(
            json.dumps({"words": text.split(), "tags": ["B-W" if len(word) > 3 else "O" for word in text.split()]})
            for text in TEXTS
        ),
    ),
}


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A folder of tiny pretrained models. BERT's is stored in bfloat16, as large ones are."""
    folder = tmp_path_factory.mktemp("hub")
    torch.manual_seed(0)
    models = {
        "gpt2": hf.GPT2LMHeadModel(hf.GPT2Config(**SIZES, bos_token_id=2, eos_token_id=3)),
        # With the usual narrow weights, all rows would get nearly one score, and a correlation would be noise.
        "bert": hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=20, initializer_range=0.2)).bfloat16(),
        "t5": hf.T5ForConditionalGeneration(
            hf.T5Config(
                vocab_size=len(WORDS), d_model=16, d_kv=8, d_ff=20, num_layers=2, num_heads=2, decoder_start_token_id=0
            )
        ),
    }
    for name, model in models.items():
        model.save_pretrained(folder / name)
        hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(folder / name)
    return folder


def train(run, task, model_name, data, backend="torch", processes=1, **overrides):
    need_devices(processes)
    changes = {
        "model.model_name": str(model_name),
        "dataset_reader.tokenizer.model_name": str(model_name),
        "model.dropout": 0,
    }
    changes |= {"train_data_path": data, "validation_data_path": data, "trainer.learning_rate_scheduler": None}
    changes |= {"distributed": {"num_processes": processes, "ddp_accelerator": backend, "device": DEVICE}}
    return accel.train(EXAMPLES / f"{task}.jsonnet", run, changes | overrides)


@pytest.mark.parametrize(
    ("task", "backend"),
    list(zip(TASKS, cycle([*reversed(BACKENDS), "pipeline"]))),
)
@pytest.mark.slow
def test_task_trains_as_one_process_and_exports(tmp_path, cli, hub, task, backend):
    name, auto, text = TASKS[task]
    (tmp_path / "data").write_text(text)
    small = {
        "dataset_reader.sequence_length": 12,
        "data_loader.global_batch_size": 8,
        "data_loader.batch_size": 4,
        "trainer.num_epochs": 2,
        "trainer.optimizer": {"type": "sgd", "lr": 0.1},
    }
    alone = train(tmp_path / "alone", task, hub / name, tmp_path / "data", **small)
    metrics = train(tmp_path / "run", task, hub / name, tmp_path / "data", backend, 2, **small)
    assert logged(tmp_path / "run", "loss") == pytest.approx(logged(tmp_path / "alone", "loss"), abs=1e-4)
    scores = [key for key in alone if key.startswith("validation_") and key != "validation_seconds"]
    assert len(scores) > 1 and [metrics[key] for key in scores] == pytest.approx(
        [alone[key] for key in scores], rel=1e-3
    )
    assert cli("consolidate", tmp_path / "run", "--output", tmp_path / "out")[0] == 0
    exported, report = getattr(hf, auto).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values()) and exported.dtype == torch.float32
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out").tokenize("plots") == ["plot", "##s"]
    if task == "token_classification":
        assert exported.config.id2label == {0: "B-W", 1: "O"} and metrics["validation_entity_f1"] > 0
    trained = accel.DdpWrappedModel.consolidate_sharded_state([tmp_path / "run"])
    torch.testing.assert_close(
        {f"pretrained.{key}": value for key, value in exported.state_dict().items()}, trained, atol=0, rtol=0
    )


class Reads:
    def __init__(self, folder, backend):
        self.folder, self.backend = folder, backend

    def __call__(self, job):
        from accel.checkpoint.tensors import TensorSource

        read, read_into = [], TensorSource.read_into
        TensorSource.read_into = lambda source, name, region, out: (
            read.append(region.numel) or read_into(source, name, region, out)
        )
        DeferredShards._gather = None
        tokens = torch.ones(4, 5, dtype=torch.long)
        accelerator = accel.DdpAccelerator.from_config(
            self.backend, cuda_device=job.device, example_batch={"tokens": tokens, "labels": tokens}
        )
        model = accel.Model.by_name("huggingface")(str(self.folder), "causal_lm", ddp_accelerator=accelerator)
        total, allocated = (
            sum(p.numel() for p in model.parameters()),
            sum(p.untyped_storage().nbytes() // 4 for p in model.parameters()),
        )
        accelerator.wrap_model(model)
        return allocated / total, sum(read) / total


@pytest.mark.parametrize("backend", PARTITIONED)
@pytest.mark.slow
def test_a_rank_reads_only_its_part_of_the_pretrained_weights(hub, backend):
    backend = {"type": backend, "split_points": ["pretrained.transformer.h.1"]} if backend == "pipeline" else backend
    results = on_ranks(Reads(hub / "gpt2", backend))
    assert all(allocated < 0.01 for allocated, _ in results) and 1 <= sum(read for _, read in results) < 1.05
    assert all(read < 0.9 for _, read in results)


def test_masks_differ_by_epoch_and_follow_berts_recipe(hub):
    reader = accel.DatasetReader.from_config(
        {"type": "masked_text", "tokenizer": {"type": "huggingface", "model_name": str(hub / "bert")}}
    )
    row = reader.instance(torch.full([2000], 7).numpy())
    first, again, second = (reader.randomize(row, (0, epoch, 0)) for epoch in (0, 0, 1))
    assert (first["tokens"] == again["tokens"]).all() and (first["labels"] != second["labels"]).any()
    assert (
        (first["labels"] == 7).sum() == 300
        and 210 < (first["tokens"] == 4).sum() < 270
        and first["tokens"][[0, -1]].tolist() == [2, 3]
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"model.task": "masked_lm"}, "needs the reader 'masked_text'"),
        ({"dataset_reader": "text"}, "needs its own tokens"),
        ({"dataset_reader.sequence_length": 5000}, "takes at most 1024 tokens"),
        ({"model.config": {"n_layers": 1}}, "Did you mean 'n_layer'"),
        ({"model.config": {"n_inner": 8}}, "changes the shape of transformer.h.0.mlp"),
        ({"model.model_name": "./absent"}, "no folder './absent'"),
    ],
)
def test_mismatched_config_is_explained(tmp_path, hub, overrides, message):
    (tmp_path / "data").write_text("the film")
    base = {
        "model.model_name": str(hub / "gpt2"),
        "train_data_path": tmp_path / "data",
        "validation_data_path": None,
        "distributed": None,
    }
    tokenizer = {} if "dataset_reader" in overrides else {"dataset_reader.tokenizer.model_name": str(hub / "gpt2")}
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(EXAMPLES / "causal_lm.jsonnet", tmp_path / "run", base | tokenizer | overrides)


@pytest.mark.slow
def test_export_with_other_names_is_a_source_of_initial_weights(tmp_path, cli):
    Architecture("gpt_neox", "causal_lm").save(tmp_path / "model")
    hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(tmp_path / "model")
    (tmp_path / "data").write_text("the film was good")
    common = {"dataset_reader.sequence_length": 8, "trainer.num_epochs": 1, "validation_data_path": None}
    train(tmp_path / "first", "causal_lm", tmp_path / "model", tmp_path / "data", **common)
    assert cli("consolidate", tmp_path / "first", "--output", tmp_path / "out")[0] == 0
    again = {"model.pretrained": False, "trainer.initial_weights": tmp_path / "out", "trainer.optimizer.lr": 0}
    train(tmp_path / "second", "causal_lm", tmp_path / "model", tmp_path / "data", **common, **again)
    torch.testing.assert_close(weights(tmp_path / "second"), weights(tmp_path / "first"), rtol=0, atol=0)


@pytest.mark.pretrained
@pytest.mark.timeout(1500)
def test_distilgpt2_trains_sharded_and_its_export_generates(tmp_path, cli):
    """tests/dropout/test_backends.py holds it to one process on every backend."""
    small = {
        "dataset_reader.sequence_length": 32,
        "data_loader.global_batch_size": 4,
        "data_loader.batch_size": 2,
        "trainer.max_steps": 2,
        "validation_data_path": None,
    }
    train(tmp_path / "run", "causal_lm", "distilbert/distilgpt2", "pydoc:train", "fairscale_fsdp", 2, **small)
    assert max(logged(tmp_path / "run", "loss")) < 7

    assert cli("consolidate", tmp_path / "run", "--output", tmp_path / "out")[0] == 0
    generate = hf.pipeline("text-generation", str(tmp_path / "out"), device="cpu")
    [result] = generate("The capital of France is", max_new_tokens=8, do_sample=False)
    assert len(result["generated_text"].split()) > 8


@pytest.mark.pretrained
@pytest.mark.timeout(1500)
def test_distilbert_learns_a_csv_and_the_export_predicts_the_same_labels(tmp_path, cli):
    data = ROOT / "configs" / "data" / "reviews.csv"
    changes = {
        "data_loader.global_batch_size": 8,
        "trainer.num_epochs": 4,
        "trainer.optimizer.lr": 5e-5,
        "trainer.checkpointer": {"save_completed_epochs": False},
    }
    metrics = train(
        tmp_path / "run",
        "sequence_classification",
        "distilbert/distilbert-base-uncased",
        data,
        "torch_fsdp",
        2,
        **changes,
    )
    assert cli("consolidate", tmp_path / "run", "--output", tmp_path / "out")[0] == 0
    rows = list(csv.DictReader(data.read_text().splitlines()))
    predicted = hf.pipeline("text-classification", str(tmp_path / "out"), device="cpu")([row["text"] for row in rows])
    assert metrics["validation_accuracy"] == 1 and [entry["label"] for entry in predicted] == [
        row["label"] for row in rows
    ]
