// T5 on pairs of texts. Run it from the repository's root.
(import 'fine_tuning.libsonnet')(
  task='seq2seq',
  model_name='google-t5/t5-small',
  reader={ type: 'text_pairs', source_prefix: 'translate English to German: ' },
  train='configs/data/translations.tsv',
  backend='fairscale_fsdp',
)
