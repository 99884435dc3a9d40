"""Tiny Hugging Face models and tokenizers, saved as a user would have them."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import accel
from tests.models.architectures import ARCHITECTURES, Architecture

WORDS = "[CLS] [PAD] [SEP] [UNK] [MASK] of the film was good bad far paris new york ##s".split()  # noqa: SIM905
BY_NAME = {architecture.name: architecture for architecture in ARCHITECTURES}


def word_pieces():
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)})


def byte_pairs(starts_texts=False):
    """Like GPT-2's, in which 'Ġ' is the space before a word; or like Llama's, with a token before each text."""
    pieces = ["<s>", "<pad>", "</s>", *"ofthe?Ġ", "of", "th", "the", "Ġof", "Ġthe"]
    merges = [("o", "f"), ("t", "h"), ("th", "e"), ("Ġ", "of"), ("Ġ", "the")]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    if not starts_texts:
        return hf.RobertaTokenizer(vocab=vocabulary, merges=merges)
    backend = Tokenizer(models.BPE(vocabulary, merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.ByteLevel(add_prefix_space=False)])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def saved(folder, model_type, task, tokenizer=None, **options):
    Architecture(model_type, task, options).save(folder / "model")
    if tokenizer is not None:
        tokenizer.save_pretrained(folder / "model")
    return str(folder / "model")


def reader_of(kind, name, tokenizer_options=None, **options):
    tokenizer = {"type": "huggingface", "model_name": str(name), "options": tokenizer_options}
    return accel.DatasetReader.from_config({"type": kind, "tokenizer": tokenizer, **options})


def files_of(model, folder):
    model.save_files(folder)
    return folder / "huggingface"
