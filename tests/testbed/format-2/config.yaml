# The whole config of this run, as hybridflow resolved it.
method: tuned
seed: 1
network:
  backend: sim
  topology: gabriel/10/5
  capacity_mbps: 10.0
  latency_ms: 2.0
  units: {}
  scale: 1.0
  capacity_spread: 0.0
  queue_packets: 100
  mtu: 1500
  unevenness: 0.3
  links: []
  events: []
  clients: 4
  placement:
    server: highest_degree
    clients: lowest_degree
  background:
    protocol: tcp
    law: poisson
    load: 0.6
    min_share: 0.01
    max_share: 0.9
    period_s: 100.0
    spread: 0.5
    catch_up: false
controller:
  listen: tcp://127.0.0.1:5555
  keys: null
  insecure: false
  capacity_mbps: 10.0
  links: []
  mtu: null
  poll_interval_s: 1.0
  scheduler: tuned
  beta: 0.5
  state_file: null
  openflow_host: 127.0.0.1
  openflow_port: 6653
  openflow_tls: null
  packet_in_per_s: 200
  metrics_host: 127.0.0.1
  metrics_port: null
training:
  rounds: 5
  target_accuracy: null
  monitor: null
  monitor_goal: null
  patience: null
  target_window: 5
  max_time_s: null
  codec: null
  download_codec: null
  upload_codec: null
  strategy: null
  options: {}
  deadline_s: null
  min_clients: 4
  client_wait_s: 120.0
  max_norm_ratio: 300.0
  max_examples_ratio: 100000.0
  metrics_port: null
data:
  name: digits
  path: null
  image_column: null
  label_column: null
  train_samples: null
  test_samples: null
  image_size: null
  partitioner:
    name: pathological
    args: {}
  classes_per_client: null
model:
  name: mlp
  width: 4
  wire_bytes: 500000
client:
  learning_rate: 0.05
  momentum: 0.9
  weight_decay: 1.0e-05
  batch_size: 32
  epochs: 1
  crop_padding: null
  compute_s: 8.0
  slow_share: 0.25
  slow_factor: 4.0
  codec_mb_per_s: 300.0
  merge_mb_per_s: 1000.0
  workers: 1
  device: null
  app: null
  initial_arrays: null
  evaluate: null
  run_config: {}
per_method: {}
target_from: null
import_from: []
derived:
  controller.scheduler:
    value: tuned
  controller.capacity_mbps:
    value: 10.0
  controller.links:
    value: []
  training.min_clients:
    value: 4
