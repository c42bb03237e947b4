# The sweep that benchmarks.parallel times: two variants at three capacities, on the demo's digits.
extends: demo
network: {backend: sim}
training: {rounds: 100, target_accuracy: null}
sweep:
  network.capacity_mbps: [5, 10, 20]
variants:
  tuned: {}
  float32: {method: tuned, training.codec: none}
