// BERT on texts with a label each. Run it from the repository's root.
(import 'fine_tuning.libsonnet')(
  task='sequence_classification',
  model_name='distilbert/distilbert-base-uncased',
  reader={ type: 'labelled_text', text_field: 'text', label_field: 'label' },
  train='configs/data/reviews.csv',
  backend='torch',
)
