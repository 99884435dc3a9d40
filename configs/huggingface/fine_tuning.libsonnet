// What the fine-tuning examples share. Each names its task, model, reader and data, and may name a backend.
local backends = {
  torch: 'torch',
  zero: { type: 'torch', shard_optimizer: true },
  fairscale_fsdp: 'fairscale_fsdp',
  torch_fsdp: 'torch_fsdp',
  pipeline: 'pipeline',
};

function(task, model_name, reader, train, validation=null, backend='torch', lr=5e-5) {
  dataset_reader: { tokenizer: { type: 'huggingface', model_name: model_name } } + reader,
  train_data_path: train,
  validation_data_path: validation,
  model: { type: 'huggingface', model_name: model_name, task: task },
  data_loader: { global_batch_size: 16, batch_size: 8, shuffle: true },
  trainer: {
    optimizer: { type: 'adamw', lr: lr },
    learning_rate_scheduler: { type: 'linear_with_warmup', warmup_steps: 2 },
    num_epochs: 3,
    grad_norm: 1.0,
  },
  distributed: { num_processes: 2, ddp_accelerator: backends[backend] },
}
