"""What AllenNLP's users bring along: it works, or the message says what to change."""

import json

import pytest

import accel
from accel.testing.task import Reference, TiedModel
from tests.support import ROOT, ROWS, assert_as_one_process, make_config


@accel.DatasetReader.register("ported")
class PortedReader(accel.DatasetReader):
    def __init__(self, field: str = "tokens", **kwargs):
        super().__init__(**kwargs)
        self.field = field

    def _read(self, path):
        with open(path) as lines:
            yield from ({self.field: row["tokens"], "labels": row["labels"]} for row in map(json.loads, lines))


@accel.Model.register("ported")
class PortedModel(accel.Model):
    def __init__(self, width: int = 1, **kwargs):
        super().__init__(**kwargs)


@accel.Model.register("with_vocab")
class WithVocab(TiedModel):
    def __init__(self, vocab):
        super().__init__()


@pytest.mark.parametrize("streaming", [False, True])
def test_ported_reader_and_config_train(tmp_path, streaming):
    overrides = {
        "dataset_reader": {"type": "ported", "max_instances": 9, "manual_distributed_sharding": False},
        "data_loader": {"batch_size": 2, "max_instances_in_memory": None, "streaming": streaming},
        "distributed": {"cuda_devices": [-1, -1]},
        "trainer.cuda_device": -1,
        "trainer.moving_average": None,
        "trainer.run_confidence_checks": False,
        "trainer.checkpointer": {"num_serialized_models_to_keep": 1},
    }
    accel.train(make_config(tmp_path), tmp_path / "run", overrides)
    assert_as_one_process(tmp_path / "run", Reference().train(ROWS[:9], 4, epochs=2), world_size=2)
    assert len(list((tmp_path / "run" / "checkpoints").iterdir())) == 1


@pytest.mark.parametrize("name", ["text", "labelled_text"])
def test_built_in_readers_take_max_instances(name):
    reader = accel.DatasetReader.from_config({"type": name, "sequence_length": 8, "max_instances": 3})
    loader = accel.DataLoader(reader, ROOT / "configs" / "data" / "reviews.csv", accel.LoaderSettings(batch_size=2))
    assert [step.rows for step in loader.steps()] == [2, 1]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"dataset_reader": {"type": "ported", "field": "text"}}, "fields text, labels, but TiedModel.forward takes"),
        ({"dataset_reader": {"type": "ported", "max_instance": 1}}, "Did you mean 'max_instances'"),
        ({"dataset_reader": "accel.DatasetReader"}, r"must define read\(self, path\)"),
        ({"dataset_reader": "text_classification_json"}, "'labelled_text' reads the same files"),
        ({"dataset_reader": {"type": "text", "tokenizer": "pretrained_transformer"}}, "named 'huggingface' here"),
        ({"model": {"type": "ported", "widht": 2}}, r"model\.widht: unknown key\. Did you mean 'width'"),
        ({"model": "with_vocab"}, r"model\.vocab: is required by 'with_vocab', but there is no vocabulary"),
        ({"trainer.run_confidence_checks": True}, "there are no confidence checks"),
        ({"trainer.validation_metric": "f1"}, r"needs \+ \(higher is better\) or -"),
        ({"trainer.learning_rate_scheduler": {"type": "noam", "num_epochs": 2}}, "knows the run's length"),
        ({"trainer.cuda_device": 0, "distributed.num_processes": 2}, "names one GPU for all"),
    ],
)
def test_what_must_be_ported_is_named(tmp_path, overrides, message):
    with pytest.raises(accel.ConfigurationError, match=message):
        accel.train(make_config(tmp_path), tmp_path / "run", overrides)
