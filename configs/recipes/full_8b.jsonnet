// Trains all weights of an 8B chat model. For one node with eight GPUs of 80 GB.
local name = 'meta-llama/Llama-3.1-8B-Instruct';
{
  dataset_reader: { type: 'chat', sequence_length: 2048, tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/chats.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'causal_lm' },
  data_loader: { global_batch_size: 64, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 1e-5 }, num_epochs: 2, grad_norm: 1.0 },
  distributed: { device: 'cuda', num_processes: 8, ddp_accelerator: { type: 'auto', memory_limit_gb: 68 } },
}
