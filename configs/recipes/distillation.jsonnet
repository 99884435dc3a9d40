// The first 4 of a model's 30 layers learn to predict as the whole model does. Run it from the repository's root.
local name = 'HuggingFaceTB/SmolLM2-135M-Instruct';
{
  dataset_reader: { type: 'chat', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/chats.jsonl',
  model: { type: 'huggingface', model_name: name, config: { num_hidden_layers: 4 }, task: 'distillation', teacher: name },
  data_loader: { global_batch_size: 4, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 5e-4 }, num_epochs: 8, grad_norm: 1.0 },
}
