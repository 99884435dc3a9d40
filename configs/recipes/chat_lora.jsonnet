// Teaches a chat model the answers in a file, through a LoRA adapter. Run it from the repository's root.
local name = 'HuggingFaceTB/SmolLM2-135M-Instruct';
{
  dataset_reader: { type: 'chat', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/chats.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'causal_lm', lora: { r: 16, alpha: 32 } },
  data_loader: { global_batch_size: 4, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 1e-3 }, num_epochs: 8, grad_norm: 1.0 },
  distributed: { num_processes: 2, ddp_accelerator: 'torch_fsdp' },
}
