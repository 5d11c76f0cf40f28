kind: resnet20
