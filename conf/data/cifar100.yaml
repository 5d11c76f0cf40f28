defaults: [_images]
kind: cifar100
root: ${cache_dir}/downloads
download: true
batch_size: 128
flip: true
