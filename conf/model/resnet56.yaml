kind: resnet56
