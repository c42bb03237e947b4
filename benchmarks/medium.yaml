# Time to 62.5% on all of CIFAR-10, in the simulator. The clients' rates and DiLoCo's outer
# step are tuning-medium.yaml's best.
extends: e1-medium
target_from: null
training: {rounds: 100, max_time_s: 2500}
sweep:
  extends: [e1-medium, e2-medium, e3-medium]
  network.background.protocol: [tcp, udp]
variants:
  tuned: &tuned {method: tuned, client.learning_rate: 0.03}
  no-relay: {<<: *tuned, training.options.relay: false}
  one-exchange: {method: tuned, training.options.exchanges: 1}
  neither: {method: tuned, training.options: {relay: false, exchanges: 1}}
  hybridflow: {}
  diloco-2: &diloco
    method: diloco
    training.codec: int4
    training.options.exchanges: 2
    training.options.rate: 1.0
    training.options.momentum: 0.8
  diloco-4: {<<: *diloco, training.options.exchanges: 4}
  diloco-float32: {<<: *diloco, training.codec: none, training.options.exchanges: 1}
