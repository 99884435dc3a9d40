// A small language model on English text that Python ships: two processes, about a minute.
// Change 'torch' to 'fairscale_fsdp', 'torch_fsdp' or 'pipeline', and the losses stay the same.
{
  dataset_reader: { type: 'text', sequence_length: 128 },
  train_data_path: 'pydoc:train',
  validation_data_path: 'pydoc:validation',
  model: { type: 'transformer_lm', hidden_size: 128, num_layers: 2, num_heads: 4 },
  data_loader: { global_batch_size: 16, batch_size: 8, shuffle: true },
  trainer: {
    optimizer: { type: 'adamw', lr: 3e-3, parameter_groups: [[['bias', 'norm'], { weight_decay: 0 }]] },
    learning_rate_scheduler: { type: 'linear_with_warmup', warmup_steps: 30 },
    num_epochs: 2,
    grad_norm: 1.0,
  },
  // Without `device`, each process takes a GPU if the machine has any.
  distributed: { num_processes: 2, device: 'cpu', ddp_accelerator: 'torch' },
}
