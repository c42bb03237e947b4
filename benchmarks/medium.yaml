# Time to 62.5% on all of CIFAR-10, in the simulator. The clients' rates are tuning-medium.yaml's best.
extends: e1-medium
target_from: null
training: {rounds: 100, max_time_s: 2500}
sweep:
  extends: [e1-medium, e2-medium, e3-medium]
  network.background.protocol: [tcp, udp]
variants:
  tuned: &tuned {method: tuned, client.learning_rate: 0.03}
  no-relay: {<<: *tuned, training.options.relay: false}
  no-short-tasks: {<<: *tuned, training.options.short_tasks: false}
  neither: {<<: *tuned, training.options: {relay: false, short_tasks: false}}
  hybridflow: {}
  diloco-int4: &diloco {method: diloco, training.codec: int4, training.options.exchanges: 4}
  diloco-float32: {method: diloco}
