defaults:
  - _self_
  - model: small_cnn
  - data: fashion_mini
  - task: auto
  - resize: none
  - shrink: none
  - prune: none
  - quant: none
  - fold: auto
  - bn: auto
  - ema: none
  - distill: none
  - optim: adamw
  - trainer: default
  - logger: wandb
  - experiment: null
  - sweeps: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

seed: 0
target: cpu  # ONNX Runtime on any x86 or Arm; or openvino, tensorrt, cuda, llamacpp, executorch
plugins: []  # modules of yours that register methods
share: []  # keys of your own code whose text may be stored, logged and shown
weights: null  # dense weights to start from, in place of training a baseline
start: null  # a finished run to compress further
keep_zeros: true  # zeros that the weights come with stay zero
resume: null  # a checkpoint or a run's folder
accept_changes: false  # go on with a run although its code or a credential has changed
threads: null  # null: this job's share of the cores
compile: false  # compile the training step; on a GPU, also replay it from CUDA graphs
cache_dir: ${oc.env:PARING_CACHE,outputs/cache}
cache_mb: 8192  # of decoded images and dense exports; the least recently used go first

callbacks: {}  # Lightning's, as NAME: {_target_: ..., and its arguments}
scheduler: null  # {_target_: ..., interval: step or epoch}, in place of optim.schedule and optim.warmup

baseline:  # dense training, with AdamW on a cosine schedule
  epochs: 8  # unless you set it, a pretrained model that knows the classes is not trained
  lr: null  # null: 0.005 from scratch, 0.002 if pretrained, or without batch norms 0.0002, and 0.00005 for model=hf
  weight_decay: 0.05
  limit_train_batches: null

calibration:  # the training images for ranges, BN statistics, second-order pruning and Taylor scores
  samples: 1024
  views: 1  # augmentations of each

blocks:  # for data=text: a language model is compressed one block at a time
  also: []  # globs of layers outside the blocks to compress too, such as lm_head
  aim: dense  # at the dense model's outputs; own: at each layer's own, as the papers do
  drift: 0.5  # the share of the residual stream's error that a layer which adds to it makes up for
  epochs: 1  # of each block's reconstruction by gradient descent, with aim=dense
  damping: 4  # the pull towards the dense weights, times a layer's inputs over the calibration tokens
  solver: admm  # of prune=obs; or sparsegpt, as in its paper

checkpoint:  # last.ckpt is also written after each epoch, and on SIGTERM and Ctrl-C
  every_seconds: 120
  every_steps: null
  best: false  # ship the epoch with the best validation score, and keep best.ckpt
  patience: null  # stop after this many validations with no gain, and ship the best

export:
  smallest: false  # ship the packed file whatever memory it takes to load
  weight_storage: portable  # or int8, for 8-bit weights: faster with VNNI and on Arm, wrong on other x86 processors
  dynamic_axes: null  # besides the batch, as in {input: [2, 3]}
  largest: null  # the largest size of each named axis, as in {length: 512}; null: the largest in the data
  min_agreement: null  # warn if the file agrees with PyTorch on fewer predictions
  latency_batch: 1  # unless you set it, data.batch_size for target=cuda
  latency_threads: 1
  latency_seconds: 1.0

sensitivity:  # for `paring sensitivity`
  kinds: [unstructured, nm, filter, bits]
  sparsities: [0.3, 0.5, 0.7, 0.8, 0.9]
  m: 4
  bits: [2, 3, 4, 6, 8]
  samples: 1000
  exclude: []
  memory_mb: 2048

search:  # for `paring search`
  goal: latency  # or size
  max_drop: null  # in points of the task's metric, on validation; null: 1 for a share, and else 2% of the dense score
  minutes: 20  # of wall time after the baseline
  trials: 100  # at most
  max_epochs: 60  # of one trial
  methods: null  # more to try, as in [prune/asp]; null: those that your plugins register
  parallel: null  # trials at once under a launcher; null: joblib's n_jobs, or else 1

hydra:
  output_subdir: null
  job:
    chdir: false
  run:
    dir: outputs/${paring_stamp:}
  sweep:
    dir: outputs/sweep-${paring_stamp:}
    subdir: ${paring_job:${hydra.overrides.task},${hydra.sweep.dir}}
