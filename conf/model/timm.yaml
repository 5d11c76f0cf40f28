kind: timm
name: resnet18.a1_in1k
pretrained: true
args: null  # further keywords for the constructor
head: auto  # keep, new, or auto: keep it where the data name the model's own classes
