# The search for medium.yaml: the same clients' rates for every method, and for DiLoCo also its
# exchanges in a pass and its outer step. Use seeds that no result uses.
extends: e1-medium
target_from: null
training: {rounds: 100, max_time_s: 650}
per_method:
  hybridflow: {training.max_time_s: 1600}
sweep:
  client.learning_rate: [0.01, 0.03]
variants:
  tuned: {}
  neither: {method: tuned, training.options: {relay: false, exchanges: 1}}
  hybridflow: {}
  diloco-2: &diloco {method: diloco, training.codec: int4, training.options.exchanges: 2}
  diloco-4: &four {<<: *diloco, training.options.exchanges: 4}
  diloco-6: {<<: *diloco, training.options.exchanges: 6}
  diloco-4-lighter: {<<: *four, training.options.rate: 1.0, training.options.momentum: 0.8}
