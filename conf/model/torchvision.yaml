kind: torchvision
name: resnet18
pretrained: true
args: null  # further keywords for the constructor
head: auto  # keep, new, or auto: keep it where the data name the model's own classes
