kind: torchvision
name: resnet18
pretrained: true
args: null  # further keywords for the constructor
