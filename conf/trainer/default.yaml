# Lightning's own arguments, for the compression stage.
max_epochs: null  # null: 3 if any chosen method trains, and else 0
max_steps: -1
accelerator: auto
devices: 1  # on each machine
num_nodes: 1  # for srun; torchrun tells it by itself
strategy: auto
precision: 32-true
accumulate_grad_batches: 1
gradient_clip_val: null
gradient_clip_algorithm: null
limit_train_batches: null
limit_val_batches: null
check_val_every_n_epoch: 1
num_sanity_val_steps: 0
log_every_n_steps: 10
enable_progress_bar: true
deterministic: null
benchmark: null
detect_anomaly: false
