kind: regression
metric: null  # rmse, mae or psnr; null: psnr for a folder of images, and else rmse
peak: 1.0  # the targets' range, for psnr
