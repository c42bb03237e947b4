# E3's network, payload and compute time, with a small CNN on a subset of CIFAR-10.
network:
  backend: sim
  topology: gabriel/35/0
  capacity_mbps: 100
  latency_ms: 2
  clients: 35
training:
  rounds: 60
  target_accuracy: 0.499  # 95% of smartflow's best three-round mean, averaged over seeds 101 to 103
  target_window: 3
data:
  name: cifar10
  train_samples: 6000
  test_samples: 2000
model:
  name: cnn
  wire_bytes: 14200000
client:
  learning_rate: 0.08
  batch_size: 64
  crop_padding: 2
  compute_s: 7.1  # 5 ms for each sample of a client's share of the full set
# A comparison works out that target anew for each seed.
target_from: {method: smartflow, share: 0.95}
