# Rounds that the links set: 2 MB over 5 Mbit/s, and 0.5 s of compute.
# The app declares nothing, so `tuned` sends float32.
method: tuned
seed: 41
network:
  backend: mininet
  topology: gabriel/15/5
  clients: 15
  capacity_mbps: 5
  latency_ms: 2
  queue_packets: 50
training: {rounds: 5, codec: none, strategy: {name: FedAvg}}
data: {name: digits}
model: {name: mlp, width: 1024, wire_bytes: 2000000}
client: {compute_s: 0.5}
