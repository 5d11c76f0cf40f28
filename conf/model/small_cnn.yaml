kind: small_cnn
