"""Sampling in `predict`, and the fields that tell its lines apart."""

from collections import Counter

import pytest
import torch
import transformers as hf

import accel
from accel.common.ranks import Ranks
from tests.experiment.test_predict import LABELLED, SMALL
from tests.experiment.tiny_runs import CHATS, END, TEXTS, config_for, huggingface_config, read_records, write_records
from tests.groups import RankGroup
from tests.support import DEVICE, TWO_RANK_LAYOUTS

on_two = RankGroup(2)


def chat_config(folder):
    return huggingface_config(folder, "llama", "causal_lm", {"type": "chat"}, [{"messages": chat} for chat in CHATS])


def lines_of(config, folder, data=None, **options):
    count = accel.predict(config, data or folder / "train.jsonl", folder / "out.jsonl", device=DEVICE, **options)
    lines = read_records(folder / "out.jsonl")
    assert len(lines) == count
    return lines


def test_samples_follow_the_probabilities_of_transformers(tmp_path, cli):
    config = write_records(tmp_path / "config.json", [chat_config(tmp_path)])
    data = write_records(tmp_path / "asked.jsonl", [{"id": "q", "messages": CHATS[0][:1]}])
    flags = ["--temperature", 1.5, "--top-k", 12, "--top-p", 0.9, "--samples", 2000, "--seed", 3]
    status, _, err = cli("predict", config, data, "--output", tmp_path / "out.jsonl", "--max-new-tokens", 1, *flags)
    assert status == 0, err
    lines = read_records(tmp_path / "out.jsonl")
    assert [(line["record"], line["id"], line["sample"]) for line in lines] == [(0, "q", n) for n in range(2000)]

    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "base").requires_grad_(False)
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokens = torch.tensor([tokenizer.apply_chat_template(CHATS[0][:1], add_generation_prompt=True)["input_ids"]])
    warpers = [hf.TemperatureLogitsWarper(1.5), hf.TopKLogitsWarper(12), hf.TopPLogitsWarper(0.9)]
    shares = hf.LogitsProcessorList(warpers)(tokens, model(tokens).logits[:, -1]).softmax(-1)[0].tolist()
    expected = {("" if token == END else tokenizer.decode([token]), token == END): p for token, p in enumerate(shares)}
    found = Counter((line["prediction"], line["finished"]) for line in lines)
    assert 1 < len(found) < 12 and found.keys() <= expected.keys()
    for answer, share in expected.items():  # within four standard deviations
        assert abs(found[answer] - 2000 * share) <= 4 * (2000 * share * (1 - share)) ** 0.5


@on_two.test
def test_the_lines_depend_on_the_seed_and_on_no_layout_or_batch_size(job, folder):
    config = Ranks().on_first(lambda: chat_config(folder))
    options = {"max_new_tokens": 5, "samples": 3}
    expected = lines_of(config, folder, **options, batch_size=64)  # one batch, and so one process
    assert [(line["record"], line["sample"]) for line in expected] == [(r, s) for r in range(12) for s in range(3)]
    assert len({line["prediction"] for line in expected}) > 20
    assert {line["finished"] for line in expected} == {False, True}

    assert lines_of(config, folder, **options, batch_size=1) == expected
    for name in ("torch_fsdp", "pipeline"):
        assert lines_of(config, folder, **options, batch_size=15, accelerator=TWO_RANK_LAYOUTS[name]) == expected
    fewer = lines_of(config, folder, max_new_tokens=5, temperature=1, seed=13370)
    assert fewer == expected[::3] != lines_of(config, folder, max_new_tokens=5, temperature=1, seed=0)
    assert lines_of(config, folder, max_new_tokens=5, top_k=1) == lines_of(config, folder, max_new_tokens=5)


def test_each_format_keeps_its_ids(tmp_path):
    parquet = pytest.importorskip("pyarrow.parquet")
    pyarrow = pytest.importorskip("pyarrow")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.csv").write_text("text,ID\nthe film,007\na plot,\n")
    (tmp_path / "data" / "b.json").write_text('[{"text": "good", "id": 0}, {"text": "bad"}, {"text": "a", "id": [1]}]')
    parquet.write_table(pyarrow.table({"id": [b"x1"], "text": ["dull"]}), tmp_path / "data" / "c.parquet")
    ids = {0: "007", 2: 0, 4: [1], 5: "x1"}
    expected = [{"record": number} | ({"id": ids[number]} if number in ids else {}) for number in range(6)]

    classifier = config_for(tmp_path, {"type": "text_classifier", **SMALL}, "labelled_text", LABELLED)
    writer = classifier | {"model": {"type": "transformer_lm", **SMALL}, "dataset_reader": "text"}
    masks = {"type": "masked_text"}
    filler = huggingface_config(tmp_path, "bert", "masked_lm", masks, LABELLED)
    for config, more in (classifier, {"probabilities"}), (writer, {"sample", "finished"}), (filler, {"fills"}):
        lines = lines_of(config, tmp_path, tmp_path / "data", max_new_tokens=1)
        assert [{key: line[key] for key in line.keys() - more - {"prediction"}} for line in lines] == expected
        assert all(more <= line.keys() for line in lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--temperature", 0.7], "--temperature needs a model that writes text"),
        (["--samples", 2], "--samples needs a model that writes text"),
        (["--temperature", -1], "temperature"),
        (["--temperature", "nan"], "temperature"),
        (["--top-p", 1.5], "top_p"),
        (["--samples", 10**9], "from 1 to 4,096"),
    ],
)
def test_bad_flags_are_refused(tmp_path, cli, flags, message):
    config = config_for(tmp_path, {"type": "text_classifier", **SMALL}, "labelled_text", LABELLED)
    data = write_records(tmp_path / "new.jsonl", [{"text": TEXTS[0]}])
    output = tmp_path / "out.jsonl"
    status, _, err = cli("predict", write_records(tmp_path / "config.json", [config]), data, "--output", output, *flags)
    assert status == 2 and message in err and not output.exists()
