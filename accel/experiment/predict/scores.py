"""How near a model's generated answers are to those in the data."""

import unicodedata
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from accel.common.errors import ConfigurationError, DataError
from accel.data.queries import Prompt, Query
from accel.experiment.predict.answers import Answerer
from accel.experiment.predict.records import read_queries
from accel.experiment.predict.sharing import answer_all, choose_batch_size
from accel.experiment.trained import TrainedModel


def import_sacrebleu() -> Any:
    try:
        import sacrebleu
    except ImportError:
        raise ConfigurationError("--generate needs sacrebleu: install accel's extra 'results'.") from None
    return sacrebleu


def generation_metrics(trained: TrainedModel, data_path: str, max_new_tokens: int) -> dict[str, float]:
    """Collective. Of the very answers that `accel predict` gives."""
    batch_size = choose_batch_size(trained, asked=None)
    answerer = Answerer(trained, trained.reader, batch_size, max_new_tokens)
    with read_queries(trained.reader, data_path, trained.model, max_new_tokens) as records:
        references = [_reference_of(query, trained) for query in records]
        answers = [answer["prediction"] for answer in answer_all(records, answerer, batch_size)]
    return text_scores(answers, references)


def text_scores(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """`exact_match` is a share from 0 to 1. `bleu` and `chrf` are sacrebleu's with its defaults, from 0 to 100."""
    sacrebleu = import_sacrebleu()
    answers = list(map(_normalised, answers))
    references = list(map(_normalised, references))
    return {
        "exact_match": fmean(answer == reference for answer, reference in zip(answers, references, strict=True)),
        "bleu": sacrebleu.corpus_bleu(answers, [references]).score,
        "chrf": sacrebleu.corpus_chrf(answers, [references]).score,
    }


def _normalised(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip()


def _reference_of(query: Query | Prompt, trained: TrainedModel) -> str:
    if not isinstance(query, Prompt):
        raise ConfigurationError(
            f"--generate needs a model that writes text, and the reader '{trained.reader.registered_name()}' "
            "gives no prompts. Leave it out."
        )
    if query.reference is None:
        raise DataError(
            f"{query.place}: has no answer to compare the model's with. --generate needs chats, preferences or "
            "pairs of texts, each with its answer. For the model's answers alone, use `accel predict`."
        )
    return query.reference
