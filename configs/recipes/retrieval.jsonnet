// An embedding model with hard negatives. Run it from the repository's root.
local name = 'sentence-transformers/all-MiniLM-L6-v2';
{
  dataset_reader: { type: 'text_pairs', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/support.jsonl',
  validation_data_path: 'configs/data/support_held_out.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'embedding' },
  data_loader: { global_batch_size: 8, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 1e-4 }, num_epochs: 2, grad_norm: 1.0, validation_metric: '+ndcg_at_10' },
}
