defaults: [_images]
kind: cifar10
root: ${cache_dir}/downloads
download: true
batch_size: 128
flip: true
