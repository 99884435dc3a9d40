// BERT on words with a tag each. Run it from the repository's root.
(import 'fine_tuning.libsonnet')(
  task='token_classification',
  model_name='distilbert/distilbert-base-uncased',
  reader={ type: 'tagged_words' },
  train='configs/data/names.jsonl',
  backend='zero',
)
