// QLoRA on a 70B chat model: adapters on a base that is held in four bits. For two GPUs of 80 GB.
local name = 'meta-llama/Llama-3.3-70B-Instruct';
{
  dataset_reader: { type: 'chat', sequence_length: 2048, tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/chats.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'causal_lm', lora: { r: 16, alpha: 32 }, frozen_dtype: 'nf4' },
  data_loader: { global_batch_size: 16, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 1e-4 }, num_epochs: 2, grad_norm: 1.0 },
  distributed: { device: 'cuda', num_processes: 2, ddp_accelerator: { type: 'auto', memory_limit_gb: 68 } },
}
