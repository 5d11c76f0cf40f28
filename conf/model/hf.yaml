# A sequence or image classifier of Hugging Face's, by its name or its folder.
kind: hf
name: null
revision: null  # a branch, tag or commit of the hub
pretrained: true
args: null  # changes to its configuration
head: auto  # keep, new, or auto: keep it where the data name or number the model's own classes
trust_remote_code: false  # run code that comes with the model
