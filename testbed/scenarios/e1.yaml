# The paper's E1: MobileNetV3-Large on all of CIFAR-10, with 15 clients.
# A round of training takes minutes on a CPU, which overruns compute_s unless network.backend=sim.
network:
  topology: gabriel/15/9
  capacity_mbps: 100
  latency_ms: 2
  clients: 15
  mtu: 9000  # At 1,500 bytes the CPU, not the links, sets an emulation's times.
  queue_packets: 170  # As many bytes as 1,000 packets of 1,500.
training:
  rounds: 200
  target_accuracy: 0.8
data:
  name: cifar10
model:
  name: mobilenet-v3-large
client:
  compute_s: 16.7  # 5 ms a sample
