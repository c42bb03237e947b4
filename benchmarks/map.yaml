# Where hybridflow beats smartflow: by the spread of link speeds, slow clients and background load.
extends: e1-mixed
sweep:
  network.capacity_spread: [0, 1, 2]
  client.slow_share: [0, 0.2]
  network.background.load: [0.3, 0.9]
variants:
  smartflow: {}
  hybridflow: {}
