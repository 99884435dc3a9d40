// Goes on pretraining GPT-2, on a mix of a folder of shards and another text. Make the folder `corpus` first.
local name = 'distilbert/distilgpt2';
{
  dataset_reader: { type: 'text', sequence_length: 64, tokenizer: { type: 'huggingface', model_name: name } },
  train_data_path: [{ path: 'corpus/', weight: 0.8 }, { path: 'pydoc:train', weight: 0.2 }],
  validation_data_path: 'pydoc:validation',
  validation_data_loader: { global_batch_size: 4, batches_per_epoch: 2 },
  model: { type: 'huggingface', model_name: name, task: 'causal_lm', dropout: 0 },
  data_loader: { global_batch_size: 8, shuffle: true },
  trainer: {
    optimizer: { type: 'muon', lr: 1e-4 },
    learning_rate_scheduler: { type: 'warmup_stable_decay', warmup_steps: 1, decay_steps: 2 },
    max_steps: 1000,
    validate_every_num_batches: 100,
    grad_norm: 1.0,
    callbacks: ['mlflow'],
  },
  distributed: { num_processes: 2, ddp_accelerator: 'torch_fsdp' },
}
