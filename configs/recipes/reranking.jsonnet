// A cross-encoder on the same records: each target has the label 1, and each negative 0. Run it from the repository's root.
local name = 'cross-encoder/ms-marco-MiniLM-L6-v2';
{
  dataset_reader: { type: 'text_pairs', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/support.jsonl',
  validation_data_path: 'configs/data/support_held_out.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'reranking' },
  data_loader: { global_batch_size: 16, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 5e-5 }, num_epochs: 1, grad_norm: 1.0, validation_metric: '+mrr' },
}
