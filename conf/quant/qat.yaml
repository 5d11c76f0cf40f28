defaults: [_grids]
kind: qat
weight_quantize_type: channel_wise_abs_max  # abs_max, channel_wise_abs_max, moving_average_abs_max
activation_quantize_type: moving_average_abs_max  # moving_average_abs_max, abs_max
moving_rate: 0.9
