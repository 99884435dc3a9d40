"""The decoders of transformers models.

A model whose tokens meet only in transformers' attention interface gets accel's KV cache there. That is the same
condition as for packing with shared prefixes, and is found by the same check. Any other model, such as an
encoder-decoder or a recurrent one, runs in transformers' own loop with its own cache, and accel chooses the tokens.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from accel.common import devices
from accel.common.errors import ConfigurationError
from accel.decoding.cache import KeyValueCache
from accel.decoding.decoder import Decoder, Forward, Row, RunPass, on_device, padded, record, steps_between_looks
from accel.decoding.host_linear import fast_linear_layers
from accel.decoding.sampling import Sampling, choose_tokens
from accel.models.huggingface import configuration
from accel.models.huggingface.head import Head
from accel.models.huggingface.loading import quietly
from accel.models.huggingface.packing import interface, traits


def stop_tokens_of(model: Any, reader: Any) -> list[int]:
    """Return the stop tokens: a chat's end of turn first, and then the model's own EOS tokens."""
    settings = model.generation_config if model.can_generate() else model.config
    own = getattr(settings, "eos_token_id", None)
    ends = [*getattr(reader, "stop_tokens", ()), *(own if isinstance(own, list) else [own])]
    return list(dict.fromkeys(token for token in ends if token is not None))


def decoder_start(model: Any) -> int:
    for settings in (model.generation_config, model.config):
        for key in ("decoder_start_token_id", "bos_token_id"):
            if isinstance(token := getattr(settings, key, None), int):
                return token
    raise ConfigurationError("model: names no token to start an answer with. Set `config: {decoder_start_token_id}`.")


def own_loop_is_wrong(model: Any) -> bool:
    """Return whether transformers' `generate` gives a decoder other logits than the pass that trains it.

    It numbers RoBERTa's positions from 0, adds a mask token to XLM's text, and mixes the states of RWKV's rows.
    """
    is_known = traits.position_padding(model) is not None or model.config.model_type in ("xlm", "rwkv")
    return is_known and not model.config.is_encoder_decoder


def token_bytes(config: Any, device: torch.device) -> int:
    """Estimate the bytes of one token's keys and values. A device is taken to hold them in half precision."""
    text = configuration.text_part(config)

    def number(key: str, default: int) -> int:
        value = vars(text).get(text.attribute_map.get(key, key))  # `getattr` refuses one that differs between layers
        return value if isinstance(value, int) and value > 0 else default

    heads = number("num_attention_heads", 1)
    size = number("qk_head_dim", number("head_dim", number("hidden_size", 1024) // heads))
    elements = 2 * number("num_hidden_layers", 24) * number("num_key_value_heads", heads) * size
    return elements * (4 if devices.is_host(device) else 2)


class CachingDecoder(Decoder):
    """Prefills by the model's own attention, and from then on attends to a `KeyValueCache`."""

    def __init__(self, model: Any, head: Head | None, device: torch.device, stop_tokens: Sequence[int]) -> None:
        super().__init__(device, stop_tokens, configuration.longest_input(model))
        self.token_bytes = token_bytes(model.config, device)
        self._model = model
        self._head = head

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),
            interface.installed(self._model),
            fast_linear_layers(self._model, self.device),
            configuration.without_router_logits(self._model.config),
        ):
            try:
                yield
            finally:
                vars(self).pop("_cache", None)

    def caching_modules(self) -> list[nn.Module] | None:
        def attends(module: nn.Module) -> bool:
            code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
            return code is not None and "ALL_ATTENTION_FUNCTIONS" in code.co_names

        return list(filter(attends, self._model.modules())) or None

    def begin(self, prompts: list[Sequence[int]], samples: list[int], most_steps: int) -> None:
        self._prompts = prompts
        self._cache = KeyValueCache([len(prompt) for prompt in prompts], samples, most_steps, self.device)

    def prefill(self, part: slice) -> Forward:
        self._cache.prefilling(part)
        tokens = padded(self._prompts[part], self.device)
        rows, width = tokens.shape
        ends = on_device([row * width + len(each) - 1 for row, each in enumerate(self._prompts[part])], self.device)

        def at_ends(values: Tensor) -> Tensor:
            return values.flatten(0, -2).index_select(0, ends)

        def forward() -> Tensor:
            positions = torch.arange(width, device=self.device).expand(rows, -1)
            if self._head is None:
                return at_ends(self._logits(tokens, positions))
            entry = self._model.get_submodule(self._head.entry)
            with entry.register_forward_pre_hook(lambda module, args: (at_ends(args[0])[None], *args[1:])):
                return self._logits(tokens, positions)[0]

        return forward

    def keep(self, rows: list[int]) -> None:
        self._cache.keep(rows)

    def step(self, tokens: Tensor) -> Forward:
        positions = self._cache.advance()
        return lambda: self._logits(tokens[:, None], positions)[:, 0]

    def _logits(self, tokens: Tensor, positions: Tensor) -> Tensor:
        with interface.caching(self._cache), interface.one_text_a_row(self.device):
            logits: Tensor = self._model(
                input_ids=tokens, position_ids=positions, use_cache=False, return_dict=True
            ).logits
        return logits


class OwnLoopDecoder(Decoder):
    """Runs transformers' `generate`. Each sample is a row of its own, and stays until all of its wave have ended."""

    most_rows = 32

    def __init__(self, model: Any, alone_above: int | None, device: torch.device, stop_tokens: Sequence[int]) -> None:
        self._is_seq2seq = model.config.is_encoder_decoder
        longest = configuration.longest_target(model.config) if self._is_seq2seq else configuration.longest_input(model)
        super().__init__(device, stop_tokens, longest)
        self.token_bytes = token_bytes(model.config, device)
        self._model = model
        self._alone_above = alone_above

    def running(self) -> AbstractContextManager[None]:
        return fast_linear_layers(self._model, self.device)

    def budget(self, prompt: Sequence[int], max_new_tokens: int) -> int:
        return super().budget([decoder_start(self._model)] if self._is_seq2seq else prompt, max_new_tokens)

    def waves(self, rows: Sequence[Row], max_cached_tokens: int) -> Iterator[list[Row]]:
        """A row that may grow to more than `alone_above` tokens gets a wave of its own."""
        # Padding on the left would shift a decoder's positions, unless they are relative.
        is_relative = bool(getattr(configuration.text_part(self._model.config), "rope_parameters", None))
        can_pad = self._is_seq2seq or is_relative
        groups: dict[tuple[int, int], list[Row]] = defaultdict(list)
        for number, row in enumerate(rows):
            is_alone = self._alone_above is not None and len(row.prompt) + row.budget > self._alone_above
            groups[0 if can_pad else len(row.prompt), number if is_alone else -1].append(row)
        for group in groups.values():
            tokens = len(group[0].prompt) + max(row.budget for row in group)
            size = max(1, min(self.most_rows, max_cached_tokens // tokens))
            yield from (group[start : start + size] for start in range(0, len(group), size))

    def complete(self, rows: list[Row], sampling: Sampling, run_pass: RunPass, most_prefilled: int) -> None:
        from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

        model = self._model
        pad_id = configuration.token_id(model.config, "pad_token_id") or 0
        prompts = [torch.tensor(row.prompt, device=devices.HOST) for row in rows]
        pad = partial(nn.utils.rnn.pad_sequence, batch_first=True, padding_side="right" if self._is_seq2seq else "left")
        tokens = pad(prompts, padding_value=pad_id).to(self.device)  # (rows, length)
        mask = pad([torch.ones_like(prompt) for prompt in prompts]).to(self.device)
        codes = on_device([row.code for row in rows], self.device)
        unread: list[Tensor] = []
        position = 0

        def choose(texts: Tensor, logits: Tensor) -> Tensor:
            """Leave transformers' argmax only the chosen token."""
            nonlocal position
            unread.append(choose_tokens(logits, sampling, codes, position))
            position += 1
            return torch.zeros_like(logits).scatter_(1, unread[-1][:, :1].long(), 1.0)

        def have_ended(texts: Tensor, *unused: Any, **also_unused: Any) -> Tensor:
            if len(unread) >= steps_between_looks(self.device):
                record(rows, unread)
                unread.clear()
            return texts.new_full([len(rows)], all(row.has_ended for row in rows), dtype=torch.bool)

        settings = GenerationConfig(
            do_sample=False,
            use_cache=True,
            max_new_tokens=max(row.budget for row in rows),
            pad_token_id=pad_id,
            decoder_start_token_id=decoder_start(model) if self._is_seq2seq else None,
            # A translator may be told its language so.
            forced_bos_token_id=model.generation_config.forced_bos_token_id if self._is_seq2seq else None,
        )
        with ExitStack() as contexts, quietly(), configuration.without_router_logits(model.config):
            # transformers fills what is unset from the model's own settings, such as beams and penalties.
            contexts.callback(setattr, model, "generation_config", model.generation_config)
            model.generation_config = settings
            model.generate(
                input_ids=tokens,
                attention_mask=mask,
                generation_config=settings,
                logits_processor=LogitsProcessorList([choose]),
                stopping_criteria=StoppingCriteriaList([have_ended]),
                synced_gpus=False,
            )
        if unread:
            record(rows, unread)
