kind: wandb
project: ${oc.env:WANDB_PROJECT,paring}
entity: null
name: null
group: null
tags: []
mode: auto  # auto: online if you have logged in, and else offline
log_model: true
