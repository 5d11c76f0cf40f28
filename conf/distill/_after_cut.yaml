defaults: [kd]
temperature: 4.0
features: 10.0
