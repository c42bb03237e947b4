# E3's network, payload and compute time, with a small CNN on all of CIFAR-10 and the paper's SGD.
network:
  backend: sim
  topology: gabriel/35/0
  clients: 35
  capacity_mbps: 100
  latency_ms: 2
training:
  rounds: 60
  target_accuracy: 0.625
  target_window: 3
data:
  name: cifar10
model:
  name: cnn-bn
  wire_bytes: 14200000
client:
  compute_s: 7.1  # 5 ms a sample
# A comparison works out a target of its own for each seed.
target_from: {method: smartflow, share: 0.95}
