# Eight clients learn handwritten digits over a loaded ten-switch network, in about a minute.
# Two of them compute slowly, so their updates arrive late and are merged in a later round.
method: tuned
seed: 1
network:
  backend: mininet
  topology: gabriel/10/5
  capacity_mbps: 10
  latency_ms: 2
  queue_packets: 100
  clients: 8
  background: {protocol: tcp, load: 0.6}
training:
  rounds: 40
  target_accuracy: 0.95
  target_window: 5
data:
  name: digits
model:
  name: mlp
  wire_bytes: 500000
client:
  learning_rate: 0.05
  compute_s: 1.0
  slow_share: 0.25
  slow_factor: 4
