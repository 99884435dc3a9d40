"""Small tokenizers, templates in the styles of well-known models, and what each makes of an answer, written out."""

import json

import numpy as np
import tokenizers
import transformers as hf

import accel

SPECIAL = ["<s>", "</s>", "<|open|>", "<|close|>", "<|head|>", "<|call|>"]
PROSE = ["user assistant model system the a kettle is green what why", "Answer: the kettle, Question: is a"] * 5

TEMPLATES = {
    # No generation prompt, and the system prompt inside the first question.
    "llama2": """{% set has_system = messages[0].role == 'system' %}
{%- for m in messages[1 if has_system else 0:] %}{% if m.role == 'user' %}{{ bos_token }}[Q]
{{- ' ' + ('<<S>>' + messages[0].content + '<</S>>' if has_system and loop.first else '') + m.content | trim }} [/Q]
{%- else %}{{ ' ' + m.content | trim + ' ' + eos_token }}{% endif %}{% endfor %}""",
    # A turn ends with another token than a text, and a call with a third.
    "llama3": """{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}
{%- for m in messages %}{{ '<|open|>' + m.role + '<|head|>\\n\\n' }}
{%- if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|call|>{% else %}{{ m.content | trim }}<|close|>
{%- endif %}{% endfor %}{% if add_generation_prompt %}{{ '<|open|>assistant<|head|>\\n\\n' }}{% endif %}""",
    "gemma": """{{ bos_token }}{% for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif %}
{{- '<|open|>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim + '<|close|>\\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|open|>model\\n' }}{% endif %}""",
    # Only the last answer keeps its reasoning.
    "qwen3": """{% for m in messages %}{{ '<|open|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' and loop.last %}{{ '<think>' + (m.reasoning_content or '') + '</think>' }}{% endif %}
{{- m.content + '<|close|>\\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|open|>assistant\\n' }}{% endif %}""",
    # The space at the end of the generation prompt would join the answer's first word.
    "spaced": """{% for m in messages %}{{ ('Question: ' if m.role == 'user' else 'Answer: ') + m.content + eos_token }}
{%- endfor %}{% if add_generation_prompt %}{{ 'Answer: ' }}{% endif %}""",
    # The system prompt stands in the last question, but only until that is answered.
    "moving": """{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]
{{- messages[0].content if loop.last and messages[0].role == 'system' else '' }}{{ m.content }}[/Q]
{%- else %}{{ m.content + eos_token }}{% endif %}{% endfor %}""",
}

TARGETS = {
    "llama2": lambda message: f" {message['content'].strip()} </s>",
    "llama3": lambda message: f"{message['content'].strip()}<|close|>",
    "gemma": lambda message: f"{message['content'].strip()}<|close|>",
    "qwen3": lambda message: f"<think>{message.get('reasoning_content', '')}</think>{message['content']}<|close|>",
    "spaced": lambda message: f"{message['content']}</s>",
    "moving": lambda message: f"{message['content']}</s>",
}


def save_tokenizer(folder, template=None):
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(PROSE, vocab_size=330, special_tokens=SPECIAL, show_progress=False)
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()), bos_token="<s>", eos_token="</s>"
    )
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def reader_config(folder, kind="chat", **options):
    return {"type": kind, "tokenizer": {"type": "huggingface", "model_name": str(folder)}, **options}


def make_reader(folder, kind="chat", **options):
    return accel.DatasetReader.from_config(reader_config(folder, kind, **options))


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def turns(*contents):
    return [{"role": ("user", "assistant")[place % 2], "content": text} for place, text in enumerate(contents)]


def answers(reader, rows, side=""):
    """For each run of targets, the ids before it and its text."""
    found = []
    for row in rows:
        tokens = list(row[f"{side}tokens"])
        labels = np.array(row[f"{side}labels"])
        edges = np.flatnonzero(np.diff([0, *(labels != -100), 0]))
        for start, stop in edges.reshape(-1, 2):
            assert list(labels[start : stop - 1]) == tokens[start + 1 : stop]
            found.append((tokens[: start + 1], reader.tokenizer.inner.decode(labels[start:stop])))
    return found


def texts(reader, rows, side=""):
    return [text for _, text in answers(reader, rows, side)]
