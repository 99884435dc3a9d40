// BERT on pairs of texts with a score each. Run it from the repository's root.
(import 'fine_tuning.libsonnet')(
  task='regression',
  model_name='distilbert/distilbert-base-uncased',
  reader={ type: 'labelled_text', text_field: 'first', pair_field: 'second', label_field: 'score' },
  train='configs/data/similarity.csv',
  backend='torch',
)
