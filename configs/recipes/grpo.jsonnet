// GRPO with LoRA: right and short answers to sums. Run it from the repository's root, with
// --include-package examples.rewards.
local name = 'HuggingFaceTB/SmolLM2-135M-Instruct';
{
  dataset_reader: { type: 'prompts', tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: 'configs/data/sums.jsonl',
  model: {
    type: 'huggingface',
    model_name: name,
    task: 'grpo',
    rewards: { last_number: 1, is_short: 1 },
    num_generations: 8,
    max_new_tokens: 16,
    samples_every: 5,
    lora: { r: 16, alpha: 32 },
  },
  data_loader: { global_batch_size: 2, shuffle: true },
  trainer: { optimizer: { type: 'adamw', lr: 3e-4 }, num_epochs: 1, grad_norm: 1.0 },
}
