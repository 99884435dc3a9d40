"""Rewards for `task: 'grpo'`: functions with TRL's signature, reward models, and calling them on groups of samples.

A reward is called once for each prompt, on one rank, with generators that are seeded by that prompt. So its values
don't depend on how a step is divided, even if it is random or compares the samples with each other.
"""

import asyncio
import copy
import importlib
import inspect
import math
import os
import threading
import traceback
import unicodedata
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from pydantic import BaseModel

from accel.common import devices
from accel.common.config.registrable import Registrable
from accel.common.errors import ConfigurationError, TrainingError, did_you_mean, some_of
from accel.common.randomness import seeded
from accel.common.storage.cache import file_digests
from accel.common.storage.files import parse_record, read_json, write_json
from accel.common.storage.kept_files import Copy
from accel.data.chat.messages import read_tools
from accel.data.rollouts import Group, TrainerState
from accel.data.tokenizers import loading

F = TypeVar("F", bound=Callable[..., Any])

FORMAT_VERSION = 1
_RECORD = "reward_models.json"
_MODEL_SUFFIXES = (".json", ".safetensors", ".bin", ".jinja", ".model", ".txt", ".tiktoken")
_MOST_TOKENS_IN_PASS = 8192
_OF_THE_READER = ("tokens", "prompt", "record", "place")


class _Registered(Registrable):
    """The registry holds classes, so each function gets one. Workers then find it as they do a user's model."""

    function: ClassVar[Callable[..., Any]]


def reward(name: str, exist_ok: bool = False) -> Callable[[F], F]:
    """Register a function as a reward, for a config's `model.rewards`. It may be `async`.

    It is called as in TRL, with lists that have an item for each sample: `prompts`, `completions`, `completion_ids`,
    and one for each other field of the record. It returns a number for each sample, or None for no opinion.
    """
    if not isinstance(name, str):
        raise ConfigurationError('accel.reward takes the name that a config uses: write @accel.reward("is_short").')

    def register(function: F) -> F:
        # Workers import the module that registers it, which need not be the one that defines it.
        caller = inspect.stack(0)[1].frame.f_globals["__name__"]
        title = getattr(function, "__qualname__", name)
        members = {"function": staticmethod(function), "__module__": caller, "__qualname__": f"reward({title})"}
        _Registered.register(name, exist_ok=exist_ok)(type(title, (_Registered,), members))
        return function

    return register


@reward("exact_match")
def exact_match(completions: list[Any], answer: list[Any]) -> list[float | None]:
    """1 if the completion, after any reasoning, is the record's `answer` or one of a list of them; else 0."""

    def plain(value: Any) -> str:
        is_whole = isinstance(value, float) and value.is_integer()  # pandas makes floats of a column with gaps
        return unicodedata.normalize("NFC", str(int(value) if is_whole else value)).strip()

    def matches(completion: Any, wanted: Any) -> float | None:
        answers = [plain(each) for each in (wanted if isinstance(wanted, list) else [wanted]) if each is not None]
        text = completion if isinstance(completion, str) else completion[-1]["content"]
        return float(plain(text.rpartition("</think>")[2]) in answers) if any(answers) else None

    return list(map(matches, completions, answer))


class RewardModel:
    """A transformers sequence classifier with one label. Each rank holds it whole, outside the model that trains."""

    def __init__(self, folder: str) -> None:
        self._folder = os.path.expanduser(folder)
        self._model: Any = None
        if Path(self._folder, "run.json").is_file():
            raise ConfigurationError(f"{folder} is a run. Export it with `accel consolidate`, and name the export.")
        with loading(self._folder) as transformers:
            config = transformers.AutoConfig.from_pretrained(self._folder)
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(self._folder)
        if config.num_labels != 1 or not any("SequenceClassification" in each for each in config.architectures or ()):
            raise ConfigurationError(
                f"'{folder}' is not a sequence classifier with one label. Train one with `task: 'reward'`, and name "
                "the folder that `accel consolidate` exports."
            )
        text = config.get_text_config()
        self._pad_id = text.pad_token_id
        self._longest = min(
            getattr(text, "max_position_embeddings", None) or math.inf, self._tokenizer.model_max_length
        )

    def nbytes(self, is_on_host: bool) -> int:
        """Return the bytes of the weights once they are loaded."""
        with loading(self._folder) as transformers, devices.META, seeded(0):
            config = transformers.AutoConfig.from_pretrained(self._folder)
            dtype = torch.float32 if is_on_host else config.dtype
            model = transformers.AutoModelForSequenceClassification.from_config(config, dtype=dtype)
        return sum(weight.nbytes for weight in model.parameters())

    def digests(self) -> dict[str, str]:
        """Return the SHA-256 of each file that the model or its tokenizer may be loaded from, by its name."""
        paths = sorted(path for path in Path(self._folder).glob("[!.]*") if path.suffix in _MODEL_SUFFIXES)
        return {path.name: digest for path, digest in file_digests([*filter(Path.is_file, paths)]).items()}

    def load(self, device: torch.device) -> None:
        dtype = torch.float32 if devices.is_host(device) else "auto"
        with loading(self._folder) as transformers, seeded(0):
            classifier = transformers.AutoModelForSequenceClassification
            self._model = classifier.from_pretrained(self._folder, dtype=dtype).to(device).eval()

    @torch.no_grad()
    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        system: list[Any] | None = None,
        tools: list[Any] | None = None,
    ) -> list[float]:
        absent = [None] * len(prompts)
        samples = zip(prompts, completions, system or absent, tools or absent, strict=True)
        rows = [torch.tensor(self._encode(*sample)) for sample in samples]
        # Without a padding token, transformers can't tell where a row ends.
        size = 1 if self._pad_id is None else max(_MOST_TOKENS_IN_PASS // max(map(len, rows)), 1)
        scores = []
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            tokens = torch.nn.utils.rnn.pad_sequence(some, True, self._pad_id or 0).to(self._model.device)
            mask = torch.nn.utils.rnn.pad_sequence(list(map(torch.ones_like, some)), True).to(tokens.device)
            scores.append(self._model(input_ids=tokens, attention_mask=mask).logits[:, 0])
        return torch.cat(scores).float().tolist()

    def _encode(self, prompt: Any, completion: Any, system: Any, tools: Any) -> list[int]:
        has_template = bool(self._tokenizer.chat_template)
        if isinstance(prompt, str) and has_template:
            prompt, completion = [{"role": "user", "content": prompt}], [{"role": "assistant", "content": completion}]
        if has_template:
            if isinstance(system, str) and system.strip() and prompt[0]["role"] != "system":  # as the policy saw it
                prompt = [{"role": "system", "content": system}, *prompt]
            tools = read_tools(tools, self._folder)
            text = self._tokenizer.apply_chat_template(prompt + completion, tools=tools, tokenize=False)
        else:
            is_text = isinstance(prompt, str)
            text = prompt + completion if is_text else "\n\n".join(each["content"] for each in prompt + completion)
        ids: list[int] = self._tokenizer(text, add_special_tokens=not has_template, verbose=False)["input_ids"]
        if len(ids) > self._longest:  # a part of the text would get another score
            raise ConfigurationError(
                f"a prompt and its completion have {len(ids)} tokens, and the reward model takes {self._longest}. "
                "Lower `max_new_tokens` or the reader's `sequence_length`, in a fork if the run has begun."
            )
        return ids


class RewardModelsRecord(BaseModel):
    """What a run knows its reward models by. It keeps no copy of them."""

    format_version: int = FORMAT_VERSION
    files: dict[str, dict[str, str]]
    """The `digests` of each, under its name in the config."""


def pin_reward_models(models: Mapping[str, RewardModel], kept: Copy) -> None:
    """Have a new run record the models' files, or refuse models whose files are not those that it has recorded."""
    found = RewardModelsRecord(files={name: model.digests() for name, model in models.items()})
    if kept.folder is None:
        kept.promise(lambda folder: write_json(folder / _RECORD, found.model_dump()))
        return
    path = kept.folder / _RECORD
    recorded = parse_record(RewardModelsRecord, read_json(path), path, "record of reward models", FORMAT_VERSION)
    for name, now in found.files.items():
        before = recorded.files.get(name, now)  # `evaluate` may be given a further one
        if changed := [file for file in before | now if before.get(file) != now.get(file)]:
            raise ConfigurationError(
                f"{name} is not the reward model that this run began with: {some_of(changed, 3)} has changed. "
                "Put the original back, or go on with this one in a fork: -s NEW --from RUN."
            )


def find_reward(name: str) -> Callable[..., Any]:
    """Return the reward that a config names: a registered one, a reward model's folder, or `module.function`."""
    registered = _Registered.list_available()
    if name in registered:
        kind: Any = _Registered.by_name(name)
        return kind.function
    if os.path.isdir(os.path.expanduser(name)):
        return RewardModel(name)
    module, _, function = name.rpartition(".")
    if module and all(part.isidentifier() for part in name.split(".")):
        try:
            if callable(found := getattr(importlib.import_module(module), function)):
                return found
        except (ModuleNotFoundError, AttributeError) as error:
            raise ConfigurationError(f"can't import the reward '{name}': {error}.") from None
    raise ConfigurationError(
        f"no reward is named '{name}', and no folder.{did_you_mean(name, registered)} Registered: "
        f"{', '.join(registered)}. Register your own with @accel.reward, and pass --include-package."
    )


# Calling the rewards.


def score_groups(
    rewards: Mapping[str, Callable[..., Any]], groups: Sequence[Group], reader: Any, state: TrainerState, seed: int
) -> list[dict[str, Any]]:
    """Return for each group its `rewards` by name, and the `metrics` and `columns` that they have logged."""
    scores: list[dict[str, Any]] = [{"rewards": {}, "metrics": [], "columns": {}} for _ in groups]
    calls = []
    for group, score in zip(groups, scores, strict=True):
        for number, (name, function) in enumerate(rewards.items()):
            arguments = _accepted(name, function, _arguments(group, reader, state, score), group)
            with _blaming(name, group), seeded(seed, *group.key, number):
                calls.append((name, group, score, function(**arguments)))

    # Those that are async wait side by side, for all groups at once.
    futures = {
        index: asyncio.run_coroutine_threadsafe(_awaited(result), _event_loop())
        for index, (*_, result) in enumerate(calls)
        if inspect.isawaitable(result)
    }
    try:
        for index, (name, group, score, result) in enumerate(calls):
            with _blaming(name, group):
                result = futures[index].result() if index in futures else result
                if isinstance(result, SystemExit):
                    raise result
                result = list(result) if isinstance(result, Iterator) else result
            score["rewards"][name] = _checked(result, name, group)
    finally:
        for future in futures.values():
            future.cancel()
    return scores


def _arguments(group: Group, reader: Any, state: TrainerState, score: dict[str, Any]) -> dict[str, Any]:
    """Return fresh copies of all that a reward may ask for, since one may change what it is given."""
    record, count = group.prompt, len(group.samples)
    prompt = record.get("prompt") or reader.tokenizer.decode(list(map(int, record["tokens"])))
    own = record.get("fields", {name: value for name, value in record.items() if name not in _OF_THE_READER})
    # A field that only other records have is None here, as it would be in a table.
    fields = dict.fromkeys(getattr(reader, "reward_fields", ())) | own | {"prompts": prompt}

    def log_metric(name: str, value: float) -> None:
        score["metrics"].append([str(name), float(value)])

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != count:
            raise ValueError(f"log_extra got {len(values)} values of '{column}' for {count} completions")
        score["columns"][str(column)] = [each if isinstance(each, int | float | None) else str(each) for each in values]

    texts = [sample.text for sample in group.samples]
    return {name: [copy.deepcopy(value) for _ in range(count)] for name, value in fields.items()} | {
        "completions": texts if isinstance(prompt, str) else [[{"role": "assistant", "content": t}] for t in texts],
        "completion_ids": [list(sample.tokens) for sample in group.samples],
        "trainer_state": state,
        "log_metric": log_metric,
        "log_extra": log_extra,
    }


def _accepted(name: str, function: Callable[..., Any], arguments: dict[str, Any], group: Group) -> dict[str, Any]:
    """Return the arguments that the function takes, and refuse one that needs another."""
    parameters = inspect.signature(function).parameters.values()
    named = [each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    for missing in (each.name for each in named if each.default is each.empty and each.name not in arguments):
        raise ConfigurationError(
            f"{group.place}: the reward '{name}' needs the field '{missing}', which this record lacks."
            f"{did_you_mean(missing, arguments)} A reward can take {some_of(arguments, 20)}."
        )
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return arguments
    return {each.name: arguments[each.name] for each in named if each.name in arguments}


def _checked(result: Any, name: str, group: Group) -> list[float | None]:
    values = result.tolist() if hasattr(result, "tolist") else result
    count = len(group.samples)
    if not isinstance(values, list | tuple) or len(values) != count:
        got = f"{len(values)} values" if isinstance(values, list | tuple) else repr(values)[:40]
        raise _failure(name, group, f"returned {got} for {count} completions, and must return a list with one for each")
    for sample, value in enumerate(values):
        try:
            is_sound = value is None or math.isfinite(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            is_sound = False
        if not is_sound:
            shown = "NaN" if isinstance(value, float) and math.isnan(value) else repr(value)[:40]
            cause = f"returned {shown} for sample {sample}, and must return a finite number, or None for no opinion"
            raise _failure(name, group, cause)
    return [None if value is None else float(value) for value in values]


@contextmanager
def _blaming(name: str, group: Group) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:  # a reward that runs generated code may meet an `exit()`
        frame = traceback.extract_tb(error.__traceback__)[-1]
        summary = traceback.format_exception_only(error)[-1].strip()[:500]
        raise _failure(name, group, f"raised {summary} (at {frame.filename}, line {frame.lineno})") from error


def _failure(name: str, group: Group, cause: str) -> TrainingError:
    return TrainingError(
        f"{group.place}: for this record, the reward '{name}' {cause}. "
        "The checkpoints from before it are kept: correct the reward, and pass --recover."
    )


async def _awaited(result: Awaitable[Any]) -> Any:
    try:
        return await result
    except SystemExit as error:  # it would end the loop, and leave its callers waiting
        return error


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """Start one loop for the whole run, since a client that a reward keeps belongs to the loop that first used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="accel-rewards", daemon=True).start()
    return loop


os.register_at_fork(after_in_child=_event_loop.cache_clear)  # its thread is not forked
