// Trains all weights of a 30B mixture of experts. For two nodes with eight GPUs of 80 GB each.
local name = 'Qwen/Qwen3-30B-A3B';
{
  dataset_reader: { type: 'chat', sequence_length: 2048, tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/chats.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'causal_lm' },
  data_loader: { global_batch_size: 64, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 1e-5 }, num_epochs: 2, grad_norm: 1.0 },
  distributed: { device: 'cuda', num_nodes: 2, num_processes: 8, ddp_accelerator: { type: 'auto', memory_limit_gb: 68 } },
}
