kind: lenet
