"""Small corpora, and a tokenizer that says what it was given."""

import json

import numpy as np

from accel import DataLoader, DatasetReader, LoaderSettings
from accel.data.readers.labelled_text import tagged_records, words_and_tags
from accel.data.sources.field_names import FieldNames
from accel.data.tokenizers import ByteTokenizer

TOKENISED = []


class Watched(ByteTokenizer):
    def encode(self, texts):
        TOKENISED.extend(texts)
        return super().encode(texts)


class Lines(DatasetReader):
    """A user's own reader."""

    def read(self, path):
        with open(path) as lines:
            for line in lines:
                TOKENISED.append(line)
                yield {"tokens": [byte + 2 for byte in json.loads(line)["text"].encode()] + [1]}


def watched(name="labelled_text", **options):
    TOKENISED.clear()
    return DatasetReader.by_name(name)(tokenizer=Watched(), **options)


def records(prefix, count):
    return [{"text": f"{prefix}{number}", "label": "abc"[number % 3]} for number in range(count)]


def write(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def sentences(path, words_field="words", tags_field="tags"):
    fields = [str(words_field), str(tags_field)]
    return [words_and_tags(record, fields) for record in tagged_records(str(path), fields, "auto", None, FieldNames())]


def plain(instances):
    return [{key: np.asarray(value).tolist() for key, value in instance.items()} for instance in instances]


def loaded(reader, path):
    reader.fit(str(path))
    return everything(reader.load(str(path)))


def everything(dataset):
    return plain(dataset[index] for index in range(len(dataset.lengths)))


def loader_of(reader, path, seed=3, **settings):
    return DataLoader(reader, path, LoaderSettings(**{"batch_size": 4, "quiet": True, **settings}), seed)


def texts_in(steps):
    """In the order of the examples' places."""
    found = []
    for step in steps:
        rows = [row for batch in step.batches for row in batch["tokens"].tolist()]
        places = [key for keys in step.keys for key in keys]
        found += [ByteTokenizer().decode(row) for _, row in sorted(zip(places, rows, strict=True))]
    return found


def epochs_of(loader, count):
    epochs = [list(loader.steps())]
    while len(epochs) < count:
        epochs.append(list(loader.steps(epochs[-1][-1].following)))
    return epochs
