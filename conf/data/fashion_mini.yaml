defaults: [_images]
kind: fashion_mini
pad: 0
flip: true
