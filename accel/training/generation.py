"""From prompts to a model's answers as text, and their scores against the data's, during training and after it."""

import logging
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any

from accel.common.errors import ConfigurationError, DataError
from accel.common.ranks import Ranks
from accel.data.queries import Queries, answer_all
from accel.data.reader import DatasetReader, Prompt, Query
from accel.data.sources.corpus import UNNAMED
from accel.decoding.decoder import check_new_tokens
from accel.decoding.sampling import GREEDY, Completion, Request, Sampling
from accel.generation import generate
from accel.model import Model
from accel.parallel.wrapped_model import DdpWrappedModel

logger = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 1_000_000_000
"""No limit of the caller's: an answer is generated whole. See `new_token_limit`."""
ANSWERS_AT_ONCE = 32
"""On a rank. It follows from no setting of the training, so every layout makes the same batches."""
TEXT_METRICS = ("exact_match", "bleu", "chrf")

_MIN_DEFAULT_LIMIT = 1024


def new_token_limit(max_new_tokens: int, reader: Any, longest_reference: int = 0) -> int:
    """Return the caller's limit; without one, a limit that fits the longest answer that the reader would train on."""
    if max_new_tokens != DEFAULT_NEW_TOKENS:
        return max_new_tokens
    return max(_MIN_DEFAULT_LIMIT, getattr(reader, "longest_answer", 0), longest_reference + 1)


def fit_prompt(prompt: Prompt, model: Any, max_new_tokens: int) -> Prompt:
    """Truncate a prompt from the left if it leaves the model no position to answer in."""
    limit = model.longest_input
    has_own_positions = getattr(model, "task", None) == "seq2seq"  # and the reader has cut its source
    if not limit or has_own_positions or len(prompt.tokens) < limit:
        return prompt
    kept = limit - min(max_new_tokens, limit // 2)
    return replace(prompt, tokens=prompt.tokens[-kept:])


def read_queries(
    reader: DatasetReader, files: Sequence[str], model: Model, max_new_tokens: int, most: int | None = None
) -> Queries:
    fit = partial(fit_prompt, model=model, max_new_tokens=new_token_limit(max_new_tokens, reader))
    return Queries(reader, files, fit, model.longest_input, most)


@dataclass(frozen=True)
class TextGenerator:
    """Answers prompts that fit the model. It is an `Answerer`."""

    wrapped: DdpWrappedModel
    reader: Any
    max_new_tokens: int
    sampling: Sampling = GREEDY
    samples: int = 1
    batch_size: int = ANSWERS_AT_ONCE
    keep_sharded: bool = False

    def records_in_batch(self, length: int) -> int:
        return max(self.batch_size // self.samples, 1)

    def data_parallel_place(self) -> tuple[int, int]:
        return self.wrapped.data_parallel_rank, self.wrapped.data_parallel_size

    def answer(self, queries: Sequence[Prompt], numbers: Sequence[int]) -> list[list[dict[str, Any]]]:
        """Collective. A record's number is the key of its samples' noise."""
        requests = [
            Request(list(map(int, prompt.tokens)), (number,), self.samples, list(map(int, prompt.stop_tokens)))
            for prompt, number in zip(queries, numbers, strict=True)
        ]
        groups = generate(self.wrapped, requests, self.max_new_tokens, self.sampling, keep_sharded=self.keep_sharded)
        return [
            [{"sample": sample, **self._decoded(request, completion)} for sample, completion in enumerate(group)]
            for request, group in zip(requests, groups, strict=True)
        ]

    def _decoded(self, request: Request, completion: Completion) -> dict[str, Any]:
        ids = list(completion.answer)
        if hasattr(self.reader, "answer_parts"):
            reasoning, text = self.reader.answer_parts(ids, request.tokens)
        else:
            reasoning, text = "", (getattr(self.reader, "answer_text", None) or self.reader.tokenizer.decode)(ids)
        return {"prediction": text, **({"reasoning": reasoning} if reasoning else {}), "finished": completion.finished}


def generate_during_training(
    wrapped: DdpWrappedModel, reader: DatasetReader, prompts: Sequence[Any], max_new_tokens: int, keep_sharded: bool
) -> list[str]:
    """Collective. Return the answers to rank 0's prompts on every rank, without affecting training."""
    prompts, max_new_tokens, keep_sharded = Ranks().broadcast([prompts, max_new_tokens, keep_sharded])
    if not isinstance(prompts, list):
        raise ConfigurationError("generate takes a list of prompts. Put a single one in a list.")
    check_new_tokens(max_new_tokens)
    max_new_tokens = new_token_limit(max_new_tokens, reader)

    model = wrapped.module
    tokenized = [reader.prompt(prompt) for prompt in prompts]
    fitted = [fit_prompt(prompt, model, max_new_tokens) for prompt in tokenized]
    if any(cut is not whole for cut, whole in zip(fitted, tokenized, strict=True)):
        logger.warning("A prompt fills the model's %d positions, so only its end is used.", model.longest_input)
    generator = TextGenerator(wrapped, reader, max_new_tokens, keep_sharded=keep_sharded)
    return [each.answers[0]["prediction"] for each in answer_all(iter(fitted), generator)]


# Scoring generated answers.


@dataclass(frozen=True)
class ReferenceSet:
    """Prompts, each with the answer that the data gives."""

    reader: DatasetReader
    prompts: Queries
    references: list[str]
    max_new_tokens: int

    @staticmethod
    def read(
        reader: DatasetReader,
        files: Sequence[str],
        model: Model,
        option: str,
        max_new_tokens: int = DEFAULT_NEW_TOKENS,
        most: int | None = None,
    ) -> "ReferenceSet":
        """`option` is the flag or key that asks for the scores, which errors name."""
        prompts = read_queries(reader, files, model, max_new_tokens, most)
        references = [_reference_of(query, reader, option) for query in prompts]
        # A token has at least one byte, so no answer that could match its reference is cut.
        limit = new_token_limit(max_new_tokens, reader, max(len(text.encode()) for text in references))
        return ReferenceSet(reader, prompts, references, limit)


def _reference_of(query: Query | Prompt, reader: DatasetReader, option: str) -> str:
    if not isinstance(query, Prompt):
        raise ConfigurationError(
            f"{option} needs a model that writes text, and the reader '{reader.registered_name()}' "
            "gives no prompts. Leave it out."
        )
    if query.reference is None:
        raise DataError(
            f"{query.place}: has no answer to compare the model's with. {option} needs chats, preferences or "
            "pairs of texts, each with its answer. For the model's answers alone, use `accel predict`."
        )
    return query.reference


def score_answers(
    wrapped: DdpWrappedModel, sets: Mapping[str, ReferenceSet], between_batches: Callable[[], None], keep_sharded: bool
) -> dict[str, dict[str, float]]:
    """Collective. Return the scores of each set's greedy answers, and under `UNNAMED` those of all sets together."""
    answers = {}
    for name, each in sets.items():
        generator = TextGenerator(wrapped, each.reader, each.max_new_tokens, keep_sharded=keep_sharded)
        answered = answer_all(iter(each.prompts), generator, lambda count: between_batches())
        answers[name] = [record.answers[0]["prediction"] for record in answered]
    scores = {name: text_scores(answers[name], each.references) for name, each in sets.items()}
    if sets and UNNAMED not in sets:
        references = [text for each in sets.values() for text in each.references]
        scores[UNNAMED] = text_scores([text for texts in answers.values() for text in texts], references)
    return scores


def import_sacrebleu(option: str = "Scoring answers") -> Any:
    try:
        import sacrebleu
    except ImportError:
        raise ConfigurationError(f"{option} needs sacrebleu: install accel's extra 'results'.") from None
    return sacrebleu


def text_scores(answers: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """Return `exact_match` (0 to 1), and `bleu` and `chrf` with sacrebleu's defaults (0 to 100)."""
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
