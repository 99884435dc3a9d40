// BERT on plain text, filling in hidden tokens.
(import 'fine_tuning.libsonnet')(
  task='masked_lm',
  model_name='distilbert/distilbert-base-uncased',
  reader={ type: 'masked_text', sequence_length: 128 },
  train='pydoc:train',
  validation='pydoc:validation',
  backend='pipeline',
)
