kind: timm
name: resnet18.a1_in1k
pretrained: true
args: null  # further keywords for the constructor
