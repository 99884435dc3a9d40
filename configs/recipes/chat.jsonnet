// The same job as chat_lora.jsonnet, training all weights.
(import 'chat_lora.jsonnet') + {
  model+: { lora: null },
  trainer+: { optimizer+: { lr: 5e-5 }, num_epochs: 3 },
}
