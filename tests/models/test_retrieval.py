"""Hard negatives, ranking measures and rerankers, against plain loops and sentence-transformers."""

import csv
import json
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf

import accel
from accel.commands import main
from accel.common.errors import ConfigurationError
from accel.common.ranks import Ranks
from accel.data.batching.costs import Packing
from accel.data.batching.padded import BatchPartitioner
from accel.data.batching.partition import MicrobatchPlanner
from accel.data.batching.prefix_tree import batch_tokens
from accel.models import ranking
from accel.models.huggingface.tasks import build_task
from tests.experiment.tiny_runs import TEXTS, WORDS, huggingface_config, read_records, write_records
from tests.groups import RankGroup
from tests.models.test_embedding import Features, vectors
from tests.support import DEVICE, ROOT, TWO_RANK_LAYOUTS, logged, weights
from tests.test_manual import RETRIEVAL, run_page

on_two = RankGroup(2)
LAYOUTS = TWO_RANK_LAYOUTS | {"pipeline": {"type": "pipeline", "num_stages": 2, "num_microbatches": 2}}
PREFIXES = {"source_prefix": "user ", "target_prefix": "assistant "}
RATE = 0.02


def make_records():
    """Some queries have several targets, some negatives are others' targets, and some records have no negatives."""
    generator = random.Random(0)
    documents = [" ".join(generator.choices(WORDS[7:15], k=3 + number % 9)) for number in range(24)]
    records = [{"source": TEXTS[number % 8], "target": documents[number]} for number in range(11)]
    for number, record in enumerate(records):
        others = generator.sample(documents[number + 1 :], number % 4)
        record |= {"negative": others[0]} if len(others) == 1 else {"negatives": others} if others else {}
    return records


def negatives_of(record):
    return [record["negative"]] if "negative" in record else record.get("negatives", [])


RECORDS = make_records()
LABELLED = [
    {"source": record["source"], "target": text, "label": label}
    for record in RECORDS
    for text, label in [(record["target"], 0.9), *((negative, 0) for negative in negatives_of(record))]
]


def retrieval_config(folder, task, model_type="bert", reader=None, **model):
    records = RECORDS if task == "embedding" else LABELLED
    stored_as = {"bert": "masked_lm", "t5": "seq2seq"}.get(model_type, "causal_lm")
    reader = {"type": "text_pairs", **(reader or {})}
    config = huggingface_config(folder, model_type, stored_as, reader, records, **model)
    if task == "reranking":  # with a head, which would otherwise be drawn; and weights that tell the texts apart
        stored = hf.AutoConfig.from_pretrained(folder / "base", num_labels=1, initializer_range=0.3)
        hf.AutoModelForSequenceClassification.from_config(stored).save_pretrained(folder / "base")
    config["model"]["task"] = task
    config["validation_data_path"] = config["train_data_path"]
    config["data_loader"] = {"global_batch_size": len(records), "batch_size": 3}
    config["trainer"] |= {"max_steps": 1, "validation_metric": "+ndcg_at_10"}
    return config


def plain_step(base, task):
    """Return the loss and the weights after one step, with each text run alone."""
    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    if task == "embedding":
        model = hf.AutoModel.from_pretrained(base)
        documents = [record["target"] for record in RECORDS]
        documents += [text for record in RECORDS for text in negatives_of(record)]
        queries = vectors(model, tokenizer, [record["source"] for record in RECORDS])
        loss = F.cross_entropy(queries @ vectors(model, tokenizer, documents).T / 0.05, torch.arange(len(RECORDS)))
    else:
        model = hf.AutoModelForSequenceClassification.from_pretrained(base)
        pairs = [tokenizer(pair["source"], pair["target"], return_tensors="pt") for pair in LABELLED]
        scores = torch.cat([model(**pair).logits[0] for pair in pairs])
        loss = F.binary_cross_entropy(scores.sigmoid(), torch.tensor([pair["label"] for pair in LABELLED]))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=RATE).step()
    trained = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.item(), {f"pretrained.{name}": weight.detach() for name, weight in trained.items()}


def assert_step(run, loss, expected):
    assert logged(run, "loss") == pytest.approx([loss], rel=1e-5)
    found = weights(run)
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-5, rtol=1e-5)


def measures(metrics, prefix=""):
    names = ("mrr", "mrr_at_10", "ndcg_at_10", "recall_at_1", "recall_at_10", "recall_at_100")
    return {name: metrics[prefix + name] for name in names}


def export(run, *flags):
    folder = run.with_name(f"export{len(flags)}")
    assert main(["consolidate", str(run), "--output", str(folder), *flags]) == 0
    return str(folder)


def evaluated_by_them(folder, records):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

    queries = {record["source"]: record["source"] for record in records}
    corpus = {text: text for record in records for text in [record["target"], *negatives_of(record)]}
    relevant = {query: {each["target"] for each in records if each["source"] == query} for query in queries}
    cutoffs = {"mrr_at_k": [10, 100], "precision_recall_at_k": [1, 10, 100], "write_csv": False}
    theirs = InformationRetrievalEvaluator(queries, corpus, relevant, **cutoffs)(st.SentenceTransformer(folder))
    named = {name.removeprefix("cosine_").replace("@", "_at_"): value for name, value in theirs.items()}
    return measures(named | {"mrr": named["mrr_at_100"]}) | {"accuracy": named["accuracy_at_1"]}


# Training.


@pytest.mark.parametrize(("task", "packing"), [("embedding", False), ("embedding", True), ("reranking", True)])
def test_a_step_is_the_plain_loops(tmp_path, task, packing):
    accel.train(retrieval_config(tmp_path, task, packing=packing), tmp_path / "run")
    assert_step(tmp_path / "run", *plain_step(tmp_path / "base", task))


def train_on(layout, config, run):
    return accel.train(config | {"distributed": {"device": DEVICE, "ddp_accelerator": layout}}, run)


@pytest.mark.slow
@on_two.tests(
    {
        "embedding": {"task": "embedding", "model_type": "bert", "names": sorted(LAYOUTS.keys() - {"mesh"})},
        "embedding_tensor": {"task": "embedding", "model_type": "llama", "names": ["mesh"]},
        "reranking": {"task": "reranking", "model_type": "bert", "names": ["pipeline", "mesh_context"]},
    }
)
def test_every_backend_gives_the_same_step_and_measures(job, folder, task, model_type, names):
    """With dropout, each is compared with padded rows in one microbatch; without, that is with the plain loop."""
    config = Ranks().on_first(lambda: retrieval_config(folder, task, model_type))
    train_on("torch_fsdp", config, folder / "plain")
    assert_step(folder / "plain", *plain_step(folder / "base", task))

    config["model"]["dropout"] = 0.2
    padded = config | {"model": config["model"] | {"packing": False}}
    padded["data_loader"] = {"global_batch_size": config["data_loader"]["global_batch_size"], "balance": False}
    expected = train_on("torch", padded, folder / "padded")
    for name in names:
        metrics = train_on(LAYOUTS[name], config, folder / name)
        assert_step(folder / name, logged(folder / "padded", "loss")[0], weights(folder / "padded"))
        assert measures(metrics, "validation_") == pytest.approx(measures(expected, "validation_")), name


def test_each_negative_has_its_own_masks_of_dropout(tmp_path):
    config = retrieval_config(tmp_path, "embedding", dropout=0.3)
    copies = [{"source": text, "target": text, "negatives": [text, text]} for text in TEXTS]
    config["train_data_path"] = write_records(tmp_path / "copies.jsonl", copies)
    config["validation_data_path"] = None
    config["trainer"]["callbacks"] = ["embedding_features"]
    accel.train(config, tmp_path / "run")
    first, second = Features.seen["negatives"].unbind(1)
    assert min((first - other).norm(dim=1).min() for other in (second, Features.seen["target"])) > 0.01


def test_only_real_tokens_are_computed_and_counted(tmp_path):
    config = retrieval_config(tmp_path, "embedding", packing=True, dropout=0.3)
    reader = accel.DatasetReader.from_config(config["dataset_reader"])
    reader.set_task("embedding")
    instances = list(reader.read(config["train_data_path"]))
    texts = [text for record in RECORDS for text in (record["source"], record["target"], *negatives_of(record))]
    real = sum(map(len, hf.AutoTokenizer.from_pretrained(tmp_path / "base")(texts)["input_ids"]))

    batch = reader.collate(instances)
    tables = accel.Model.from_config(config["model"]).pack_microbatch(batch)["packed"]["joined"]
    packing = Packing(joins_rows=True)
    assert sum(len(spans["places"]) for spans in tables.values()) == real == sum(map(reader.length, instances))
    assert MicrobatchPlanner(BatchPartitioner(1, 16), reader, packing).tokens(instances) == real
    assert batch_tokens(batch, packing) == real

    # Lengths that are rounded for a device add no slots.
    planner = MicrobatchPlanner(BatchPartitioner(1, 16), reader)
    rounded = planner.collate(instances[:2], instances[3])
    assert rounded["negative_tokens"].shape[:2] == (2, 1)
    assert "negative_tokens" not in reader.collate(instances[:1])


def test_a_task_without_keys_is_built_after_a_compilation():
    torch.compile(torch.neg, backend="eager")(torch.ones(1))  # which wraps the constructor of all modules
    assert build_task("reranking").name == "reranking"


# Ranking measures.


def test_the_measures_are_sentence_transformers_for_any_step_size(tmp_path):
    config = retrieval_config(tmp_path, "embedding", reader=PREFIXES, lora={"r": 2})
    parts = {"first": RECORDS[:5], "second": RECORDS[5:]}
    config["validation_data_path"] = {name: write_records(tmp_path / f"{name}.jsonl", parts[name]) for name in parts}
    config["validation_data_loader"] = {"global_batch_size": 2}
    metrics = accel.train(config, tmp_path / "run")
    folder = export(tmp_path / "run")
    for prefix, records in {"": RECORDS, "first_": parts["first"], "second_": parts["second"]}.items():
        expected = evaluated_by_them(folder, records)
        assert {name: metrics[f"validation_{prefix}{name}"] for name in expected} == pytest.approx(expected)

    larger = {"validation_data_loader.global_batch_size": 7}
    evaluated = accel.evaluate(tmp_path / "run", config["train_data_path"], larger)
    assert measures(evaluated) == pytest.approx(measures(metrics, "validation_"))


def test_an_older_run_goes_on_without_negatives_and_has_its_best_scored_again(tmp_path):
    config = retrieval_config(tmp_path, "embedding", reader={"fields": {"negative": None, "negatives": None}})
    config["trainer"] |= {"validation_metric": "+mrr", "max_steps": 2}
    accel.train(config, tmp_path / "whole")
    run = tmp_path / "run"
    accel.train(config, run, {"trainer.max_steps": 1})
    del config["dataset_reader"]["fields"]
    (run / "config.json").write_text(json.dumps(config))
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"format_version": 3, "keeps_first_defaults": False}))

    accel.train(config, run, recover=True)
    assert logged(run, "loss") == pytest.approx(logged(tmp_path / "whole", "loss"), rel=1e-5)
    assert json.loads((run / "run.json").read_text())["yardstick"] == 1


def ranked(queries, documents, pairs):
    rankings = ranking.Rankings()
    for query, document in pairs:
        own = {"query_keys": torch.tensor([[query]]), "queries": queries[None, query]}
        slots = torch.tensor([[document, *range(len(documents))]])
        rankings.add(own | {"document_keys": slots[..., None], "documents": documents[slots]})
    return rankings.metrics()


def test_blocks_give_the_places_of_a_full_sort(monkeypatch):
    monkeypatch.setattr(ranking, "_PAIRS_IN_BLOCK", 3)
    monkeypatch.setattr(ranking, "_DOCUMENTS_IN_BLOCK", 7)
    generator = torch.Generator().manual_seed(0)
    queries, documents = torch.randn(10, 4, generator=generator), torch.randn(30, 4, generator=generator)
    places = (queries @ documents.T).argsort(descending=True).argsort() + 1  # (queries, documents)
    relevant = places[:, :3].double()
    metrics = ranked(queries, documents, [(query, document) for query in range(10) for document in (0, 1, 2, 0)])
    assert metrics["mrr"] == pytest.approx((1 / relevant.amin(1)).mean().item())
    assert metrics["recall_at_10"] == pytest.approx((relevant <= 10).double().mean().item())


@pytest.mark.parametrize("value", [1.0, torch.nan])
def test_a_collapsed_model_ranks_the_relevant_documents_last(value):
    metrics = ranked(torch.full((1, 2), value), torch.full((5, 2), value), [(0, 0), (0, 1)])
    assert (metrics["accuracy"], metrics["mrr"]) == (0, 1 / 4)


# Rerankers in sentence-transformers.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "reader", "model"),
    [
        ("bert", {"source_prefix": "user ", "sequence_length": 14}, {"lora": {"r": 2}}),
        ("llama", {}, {}),
    ],
)
def test_a_cross_encoder_gives_the_predicted_scores_and_measures(tmp_path, model_type, reader, model):
    st = pytest.importorskip("sentence_transformers")
    from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator

    config = retrieval_config(tmp_path, "reranking", model_type, reader, **model)
    metrics = accel.train(config, tmp_path / "run")
    accel.predict(tmp_path / "run", config["train_data_path"], tmp_path / "scores.jsonl")
    scores = [line["prediction"] for line in read_records(tmp_path / "scores.jsonl")]
    for flags in [["--adapter"]] * bool(model) + [[]]:
        folder = export(tmp_path / "run", *flags)
        theirs = st.CrossEncoder(folder, device="cpu")
        assert theirs.predict([(pair["source"], pair["target"]) for pair in LABELLED]) == pytest.approx(
            scores, abs=1e-5
        )

    samples = {pair["source"]: {"query": pair["source"], "positive": [], "negative": []} for pair in LABELLED}
    for pair in LABELLED:
        samples[pair["source"]]["positive" if pair["label"] else "negative"].append(pair["target"])
    if not reader:  # cut off, some of its pairs are the same, and sentence-transformers breaks ties otherwise
        expected = CrossEncoderRerankingEvaluator([each for each in samples.values() if each["negative"]])(theirs)
        assert metrics["validation_mrr_at_10"] == pytest.approx(expected["mrr@10"])
        assert metrics["validation_ndcg_at_10"] == pytest.approx(expected["ndcg@10"])

    # As a base, the export brings its prompt and its length.
    config["model"] = {"type": "huggingface", "model_name": folder, "task": "reranking"}
    config["dataset_reader"] = {"type": "text_pairs", "tokenizer": {"type": "huggingface", "model_name": folder}}
    config["trainer"]["optimizer"] = {"type": "sgd", "lr": 0}
    assert accel.train(config, tmp_path / "again")["validation_loss"] == pytest.approx(metrics["validation_loss"], 1e-5)


# Reading.


@pytest.fixture
def read(tmp_path):
    hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(tmp_path)

    def read(records, task="embedding", **options):
        tokenizer = {"type": "huggingface", "model_name": str(tmp_path)}
        reader = accel.DatasetReader.from_config({"type": "text_pairs", "tokenizer": tokenizer, **options})
        reader.set_task(task)
        path = write_records(tmp_path / "records.jsonl", records) if isinstance(records, list) else str(records)
        cached = reader.load(path)
        instances = [cached[index] for index in range(len(cached.lengths))]
        assert instances == list(reader.read(path))
        return instances

    return read


def test_negatives_are_the_same_however_they_are_saved(tmp_path, read):
    pyarrow = pytest.importorskip("pyarrow")
    parquet = pytest.importorskip("pyarrow.parquet")
    expected = read(RECORDS)
    assert [len(each.get("negative_tokens", [])) for each in expected] == [len(negatives_of(each)) for each in RECORDS]

    pairs = [({key: record[key] for key in ("source", "target")}, negatives_of(record)) for record in RECORDS]
    listed = [pair | {"negatives": texts} for pair, texts in pairs]
    numbered = [pair | {f"negative_{n + 1}": [*texts, *[None] * 3][n] for n in range(3)} for pair, texts in pairs]
    for records in (listed, numbered):
        parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "records.parquet")
        with (tmp_path / "records.csv").open("w") as file:
            csv.writer(file).writerows([records[0], *(record.values() for record in records)])
        assert read(records) == read(tmp_path / "records.parquet") == read(tmp_path / "records.csv") == expected

    nested = [pair | {"mined": {"texts": texts}} for pair, texts in pairs]
    assert read(nested, fields={"negatives": "mined.texts"}) == expected
    assert read(listed, fields={"negatives": None}) == read([pair for pair, _ in pairs])
    hard_labels = [pair | {"label": pair["label"] > 0} for pair in LABELLED]
    assert read(listed, "reranking") == read(hard_labels, "reranking")


@pytest.mark.parametrize(
    ("task", "fields", "message"),
    [
        ("embedding", {"negatives": [17, 4]}, "must hold their texts"),
        ("embedding", {"negatives": [{"text": "bad"}]}, "must hold their texts"),
        ("embedding", {"negatives": "['bad', 'dull"}, "not a whole one"),
        ("embedding", {"negatives": ["bad"] * 1001}, "has 1,001 negatives"),
        ("embedding", {"hard_negatives": ["bad"]}, "would not be trained on"),
        ("seq2seq", {"negative": "bad"}, "would not be trained on"),
        ("reranking", {}, "has no 'label'"),
        ("reranking", {"label": 3}, "is not a number from 0"),
        ("reranking", {"label": "maybe"}, "is not a number from 0"),
    ],
)
def test_a_record_that_would_be_misread_is_refused(read, task, fields, message):
    with pytest.raises(accel.DataError, match=f"line 1: .*{message}"):
        read([{"source": "the film", "target": "good", **fields}], task)


def test_keys_that_a_task_would_not_use_are_refused(read, caplog):
    with pytest.raises(ConfigurationError, match="no `target_prefix`"):
        read(LABELLED, "reranking", target_prefix="the ")
    with pytest.raises(ConfigurationError, match=r"`fields\.label`: the task 'embedding'"):
        read(RECORDS, fields={"label": "score"})
    read([{"source": "the film", "target": "good"}], fields={"negatives": "misspelt"})
    assert "no record has 'misspelt'" in caplog.text


# The manual's page, on real models.


@pytest.mark.pretrained
@pytest.mark.timeout(600)
def test_the_recipes_beat_their_bases_on_held_out_queries(tmp_path, monkeypatch, cli):
    st = pytest.importorskip("sentence_transformers")
    run_page(RETRIEVAL, tmp_path, monkeypatch, cli)
    held_out = read_records(ROOT / "configs" / "data" / "support_held_out.jsonl")
    tuned = json.loads((tmp_path / "runs" / "retrieval" / "metrics.json").read_text())
    base = evaluated_by_them("sentence-transformers/all-MiniLM-L6-v2", held_out)
    assert measures(tuned, "best_validation_") == pytest.approx(measures(evaluated_by_them("retriever", held_out)))
    assert tuned["best_validation_ndcg_at_10"] > base["ndcg_at_10"] + 0.05

    # This base names no sigmoid, so the scores are logits.
    scores = [line["prediction"] for line in read_records(tmp_path / "scores.jsonl")]
    pairs = [(record["source"], record["target"]) for record in held_out]
    assert st.CrossEncoder("reranker").predict(pairs) == pytest.approx(scores, abs=1e-4)
    assert not all(0 < score < 1 for score in scores)
