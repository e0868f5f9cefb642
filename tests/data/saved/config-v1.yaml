optexplore: 1
name: adamw
lr: 0.003
betas:
- 0.9
- 0.999
eps: 1.0e-08
weight_decay: 0.01
amsgrad: false
maximize: false
fused: true
schedule:
  name: cosine
  warmup: 0.05
  floor: 0.0
  total_steps: null
  unit: step
schedules: {}
clip_norm: 1.0
clip_value: null
groups:
- match: head
  name: head
  lr_mult: 10.0
  weight_decay: 0
decay_bias_and_norm: true
