// MiniLM on questions, each against all 16 answers of its step. Run it from the repository's root.
(import 'fine_tuning.libsonnet')(
  task='embedding',
  model_name='sentence-transformers/all-MiniLM-L6-v2',
  reader={ type: 'text_pairs' },
  train='configs/data/questions.tsv',
  backend='torch_fsdp',
)
