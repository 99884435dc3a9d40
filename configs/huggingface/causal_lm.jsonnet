// GPT-2 on plain text.
(import 'fine_tuning.libsonnet')(
  task='causal_lm',
  model_name='distilbert/distilgpt2',
  reader={ type: 'text', sequence_length: 128 },
  train='pydoc:train',
  validation='pydoc:validation',
  backend='torch_fsdp',
)
