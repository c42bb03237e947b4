# e1-medium on a graph and a seed that nothing was tuned on. Link rates, queues and payload are at a
# twentieth, so that two cores can switch them, which leaves transfer and compute times as they are.
extends: e1-medium
seed: 31
target_from: null
network: {backend: mininet, topology: gabriel/15/3, capacity_mbps: 5, queue_packets: 50}
model: {wire_bytes: 710000}
training: {rounds: 100}
