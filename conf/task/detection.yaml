kind: detection
metric: null  # map, or map50
decode: null  # module.function, from your model's output to (boxes in pixels, class scores)
loss: null  # module.function of your model's output and the targets; null: the model's own, or else distillation
iou: null  # the overlap from which NMS removes a box; null: the model's own, or else 0.5
truth: 0.5  # without labels, the score from which the dense model's boxes count as true
