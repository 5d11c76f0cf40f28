kind: wandb
project: ${oc.env:WANDB_PROJECT,paring}
entity: null
name: null
group: null
tags: []
mode: auto  # auto: online if you have logged in, and else offline
log_model: false  # send the exported files, and so the weights
log_samples: false  # send test samples, such as the images of a segmenter
