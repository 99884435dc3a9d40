"""The records to be answered. All are read before the first is, so that a bad one costs no predictions."""

import logging
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

from accel.common.errors import DataError
from accel.common.notices import counted
from accel.data.corpus_reading import files_for
from accel.data.queries import Blanks, Prompt, Query
from accel.data.reader import DatasetReader
from accel.models.model import Model
from accel.training.generation import fit_prompt

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Records:
    """Kept in a temporary file without a name, which nothing but this process writes."""

    file: IO[bytes]
    count: int

    def __iter__(self) -> Iterator[Query | Prompt]:
        self.file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self.file)


@dataclass
class _Oddity:
    """Something to say of some records, once."""

    message: str
    count: int = 0
    first_place: str = ""

    def note(self, place: str) -> None:
        self.count += 1
        self.first_place = self.first_place or place

    def report(self) -> None:
        if self.count:
            logger.warning("%s: %s (%s in all).", self.first_place, self.message, counted(self.count, "record"))


@contextmanager
def read_queries(reader: DatasetReader, data_path: str, model: Model, max_new_tokens: int) -> Iterator[Records]:
    too_long = _Oddity(f"fills the model's {model.longest_input} positions, so only its end is used")
    without_blank = _Oddity("has no mask token, so it comes back as it is")
    count = 0
    with tempfile.TemporaryFile() as file:
        for path in files_for(reader, data_path):
            for query in reader.queries(str(path)):
                kept = fit_prompt(query, model, max_new_tokens) if isinstance(query, Prompt) else query
                if kept is not query:
                    too_long.note(query.place)
                if isinstance(query, Blanks) and not any(query.positions):
                    without_blank.note(query.place)
                pickle.dump(kept, file)
                count += 1
        if not count:
            raise DataError(f"{data_path}: holds no records.")
        too_long.report()
        without_blank.report()
        yield Records(file, count)
