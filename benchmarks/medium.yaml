# Time to 62.5% on all of CIFAR-10, in the simulator. The clients' rates are tuning-medium.yaml's best.
extends: e1-medium
target_from: null
training: {rounds: 100, max_time_s: 2500}
sweep:
  extends: [e1-medium, e2-medium, e3-medium]
  network.background.protocol: [tcp, udp]
variants:
  tuned: {}
  hybridflow: {}
  diloco-2: &diloco {method: diloco, training.codec: int4, training.options.exchanges: 2}
  diloco-6: {<<: *diloco, training.options.exchanges: 6, client.learning_rate: 0.03}
  diloco-float32: {method: diloco}
  no-relay: {method: tuned, training.options.relay: false}
  no-short-tasks: {method: tuned, training.options.short_tasks: false}
  neither: {method: tuned, training.options: {relay: false, short_tasks: false}}
