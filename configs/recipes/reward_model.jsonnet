// A reward model from pairs of answers: a LoRA adapter and a new head. Run it from the repository's root.
local name = 'HuggingFaceTB/SmolLM2-135M-Instruct';
{
  dataset_reader: { type: 'preferences', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/preferences.jsonl',
  model: { type: 'huggingface', model_name: name, task: 'reward', lora: { r: 16, alpha: 32 } },
  data_loader: { global_batch_size: 4, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 5e-4 }, num_epochs: 3, grad_norm: 1.0 },
}
