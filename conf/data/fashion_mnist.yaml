defaults: [_images]
kind: fashion_mnist
root: ${cache_dir}/downloads
download: true
batch_size: 128
pad: 1
flip: true
