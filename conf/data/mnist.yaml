defaults: [_images]
kind: mnist
root: ${cache_dir}/downloads
download: true
batch_size: 128
pad: 2
