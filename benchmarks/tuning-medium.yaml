# The search for medium.yaml: the same clients' rates for every method, and for DiLoCo also its
# exchanges in a pass. Use seeds that no result uses.
extends: e1-medium
target_from: null
training: {rounds: 100, max_time_s: 1600}
sweep:
  client.learning_rate: [0.01, 0.03]
variants:
  tuned: {}
  hybridflow: {}
  diloco-2: &diloco {method: diloco, training.codec: int4, training.options.exchanges: 2}
  diloco-6: {<<: *diloco, training.options.exchanges: 6}
