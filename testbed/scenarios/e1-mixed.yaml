# e1-small's training on GÉANT's graph of 2001, whose outlying sites have only one link.
# The speeds are generated, with the spread that the Topology Zoo's speeds for that network have.
network:
  backend: sim
  topology: topozoo/Geant2001
  capacity_mbps: 100  # The median link.
  capacity_spread: 2
  latency_ms: 2
  clients: 15
  placement: {clients: random}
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
