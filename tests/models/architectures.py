"""Tiny random models of many architectures, rows for them, and what transformers computes on those rows."""

import copy
import dataclasses
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import transformers as hf

VOCABULARY = 40
CLASSES = 3
FIRST_WORD = 5
"""The ids below it are special."""

# Each config takes those of these that it knows. Wide weights make a random model's loss depend clearly on its input.
_TINY = {
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "dim", "emb_dim", "embed_dim", "word_embed_proj_dim"], 16),
    **dict.fromkeys(["embedding_size", "pooler_hidden_size"], 16),
    **dict.fromkeys(["intermediate_size", "hidden_dim", "ffn_dim", "d_ff", "d_inner", "n_inner", "dff"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 24),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "n_layer", "n_layers", "encoder_layers", "decoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "num_heads", "n_head", "n_heads", "num_key_value_heads"], 2),
    **dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "d_head"], 8),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["max_position_embeddings", "n_positions"], 64),
    **dict.fromkeys(["initializer_range", "init_std"], 0.2),
    "shared_expert_intermediate_size": 24,
    "num_experts_per_tok": 2,
    "rotary_dim": 4,
    "sliding_window": 4,
    "vocab_size": VOCABULARY,
    "bos_token_id": 0,
    "pad_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 2,
}

AUTO_CLASSES = {
    "causal_lm": hf.AutoModelForCausalLM,
    "masked_lm": hf.AutoModelForMaskedLM,
    "seq2seq": hf.AutoModelForSeq2SeqLM,
    "sequence_classification": hf.AutoModelForSequenceClassification,
    "token_classification": hf.AutoModelForTokenClassification,
    "regression": hf.AutoModelForSequenceClassification,
}


def tiny_options(model_type, **options):
    known = {entry.name for entry in dataclasses.fields(hf.CONFIG_MAPPING[model_type])}
    return {key: value for key, value in _TINY.items() if key in known} | options


@dataclass(frozen=True)
class Architecture:
    model_type: str
    task: str
    options: dict = field(default_factory=dict)
    """Entries of the saved config."""
    stored_as: torch.dtype = torch.float32
    reference_options: dict = field(default_factory=dict)
    """What a user of transformers must know to pass to `from_pretrained`."""
    rows_interact: bool = False
    """In transformers too, the loss depends on which rows share a batch, so each must be run alone."""

    @property
    def name(self):
        return f"{self.model_type}-{self.task}"

    def config(self):
        labels = {"num_labels": 1 if self.task == "regression" else CLASSES}
        options = copy.deepcopy(tiny_options(self.model_type, **labels, **self.options))
        return hf.AutoConfig.for_model(self.model_type, **options)

    def save(self, folder):
        torch.manual_seed(0)
        AUTO_CLASSES[self.task].from_config(self.config()).to(self.stored_as).save_pretrained(folder)

    def load(self, folder, **options):
        """As transformers loads it, without dropout."""
        return AUTO_CLASSES[self.task].from_pretrained(folder, dtype=torch.float32, **self.reference_options, **options)

    def rows(self):
        """Instances of different lengths, as the task's reader would give them."""
        generator = torch.Generator().manual_seed(1)

        def words(count):
            return torch.randint(FIRST_WORD, VOCABULARY, [count], generator=generator).tolist()

        return [self._row([0, *words(length), 2], words) for length in (7, 3, 9, 4)]

    def loss(self, model):
        """The mean over all targets of transformers' own loss, with each row alone and so without padding."""
        if self.options.get("output_router_logits"):
            return self._loss_of_one_batch(model)
        total = 0
        targets = 0
        for row in self.rows():
            labels = torch.tensor([row["labels"]])
            count = int((labels != -100).sum())
            total = total + count * model(**self._arguments(row, model)).loss
            targets += count
        return total / targets

    def _loss_of_one_batch(self, model):
        """Experts are balanced over all rows together, without their padding."""
        tokens, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in self.rows()], True, fill)
            for key, fill in [("tokens", 1), ("labels", -100)]
        )
        return model(input_ids=tokens, attention_mask=(labels != -100).long(), labels=labels, shift_labels=labels).loss

    def _row(self, ids, words):
        if self.task == "causal_lm":
            return {"tokens": ids[:-1], "labels": ids[1:]}
        labels = {
            "masked_lm": [word if place % 3 == 1 else -100 for place, word in enumerate(words(len(ids)))],
            "seq2seq": [*words(12 - len(ids)), 2],
            "sequence_classification": ids[1] % CLASSES,
            "token_classification": [-100, *(word % CLASSES for word in ids[1:-1]), -100],
            "regression": ids[1] / 16,
        }
        return {"tokens": ids, "mask": [1] * len(ids), "labels": labels[self.task]}

    def _arguments(self, row, model):
        tokens = torch.tensor([row["tokens"]])
        labels = torch.tensor([row["labels"]])
        if self.task == "seq2seq":
            # The collator only pads with the tokenizer, and one row needs no padding.
            padder = SimpleNamespace(pad=lambda rows, **_: hf.BatchEncoding(), padding_side="right")
            batch = hf.DataCollatorForSeq2Seq(padder, model)([{"labels": row["labels"]}])
            return {**batch, "input_ids": tokens, "attention_mask": torch.ones_like(tokens), "use_cache": False}
        if self.task != "causal_lm":
            return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
        whole = torch.cat([tokens[:, :1], labels], 1)
        return {"input_ids": whole, "labels": whole}


_BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
_GEMMA_WITH_VISION = {
    "text_config": tiny_options("gemma3_text", attention_dropout=0.5),
    "vision_config": tiny_options("siglip_vision_model", num_hidden_layers=1, image_size=8, patch_size=4),
    "mm_tokens_per_image": 4,
}
_TWO_BERTS = {
    "encoder": tiny_options("bert") | {"model_type": "bert"},
    "decoder": tiny_options("bert", is_decoder=True, add_cross_attention=True) | {"model_type": "bert"},
    "decoder_start_token_id": 0,
    "pad_token_id": 1,
}

ARCHITECTURES = [
    Architecture("gpt2", "causal_lm"),
    Architecture("gpt_neox", "causal_lm", stored_as=torch.float16),
    Architecture("gptj", "causal_lm", stored_as=torch.float16),
    Architecture("opt", "causal_lm", {"layerdrop": 0.5}),
    Architecture("bloom", "causal_lm"),
    Architecture("falcon", "causal_lm"),
    Architecture("llama", "causal_lm", stored_as=torch.bfloat16),
    Architecture("mistral", "causal_lm"),
    Architecture("qwen3", "causal_lm", {"tie_word_embeddings": True}),
    Architecture("phi3", "causal_lm"),
    Architecture("gemma2", "causal_lm", {"hidden_size": 24}, stored_as=torch.bfloat16),
    Architecture("gemma3", "causal_lm", _GEMMA_WITH_VISION),
    Architecture("granite", "causal_lm", {"logits_scaling": 4.0}),
    Architecture("cohere", "causal_lm"),
    Architecture("mamba", "causal_lm", {"state_size": 4}),
    Architecture("mixtral", "causal_lm", _BALANCED, stored_as=torch.bfloat16),
    Architecture("qwen2_moe", "causal_lm"),
    Architecture("gpt_oss", "causal_lm", _BALANCED),
    Architecture("bert", "causal_lm", reference_options={"is_decoder": True}),
    Architecture("bert", "masked_lm", stored_as=torch.bfloat16),
    Architecture("roberta", "masked_lm"),
    Architecture("albert", "masked_lm"),
    Architecture("modernbert", "masked_lm", {"cls_token_id": 0, "sep_token_id": 2, "local_attention": 4}),
    Architecture("nomic_bert", "masked_lm"),
    Architecture("t5", "seq2seq", {"decoder_start_token_id": 1}),
    Architecture("mt5", "seq2seq"),
    Architecture("bart", "seq2seq", stored_as=torch.float16),
    Architecture("mbart", "seq2seq"),
    Architecture("marian", "seq2seq", {"decoder_vocab_size": VOCABULARY}, stored_as=torch.float16),
    Architecture("m2m_100", "seq2seq", stored_as=torch.bfloat16),
    Architecture("fsmt", "seq2seq", {"src_vocab_size": VOCABULARY, "tgt_vocab_size": VOCABULARY}),
    Architecture("encoder-decoder", "seq2seq", _TWO_BERTS),
    Architecture("distilbert", "sequence_classification"),
    Architecture("deberta-v2", "sequence_classification"),
    Architecture("xlnet", "sequence_classification"),
    Architecture("bart", "sequence_classification"),
    Architecture("gpt2", "sequence_classification", {"pad_token_id": None, "eos_token_id": 3}),
    Architecture("llama", "sequence_classification", {"pad_token_id": None, "eos_token_id": [3, 4]}),
    Architecture("convbert", "sequence_classification", {"conv_kernel_size": 3}, rows_interact=True),
    Architecture("xlm-roberta", "token_classification"),
    Architecture("mpnet", "token_classification"),
    Architecture("gpt2", "token_classification"),
    Architecture("electra", "regression"),
    Architecture("qwen2", "regression"),
]
