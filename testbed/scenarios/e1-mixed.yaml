# e1-small with links as unequal as those of real research networks, so that some clients are slow
# to reach. Of the Topology Zoo's networks that state their speeds, the median has a spread of 1.2.
network:
  backend: sim
  topology: gabriel/15/9
  capacity_mbps: 100  # The median link.
  capacity_spread: 1.2
  latency_ms: 2
  clients: 15
training:
  rounds: 60
  target_accuracy: 0.49  # e1-small's
  target_window: 3
data:
  name: cifar10
  train_samples: 6000
  test_samples: 2000
model:
  name: cnn
  wire_bytes: 14200000
client:
  learning_rate: 0.05
  batch_size: 64
  crop_padding: 2
  compute_s: 16.7  # 5 ms for each sample of a client's share of the full set
# A comparison works out that target anew for each seed.
target_from: {method: smartflow, share: 0.95}
