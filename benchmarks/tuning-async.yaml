# The search of tuning.yaml for the methods with no rounds of their own, beside plain FedAvg. Each
# gets the time that headline.yaml judges it on. Use seeds that no result uses.
extends: e1-small
target_from: null
training: {rounds: 100000, max_time_s: 3000}
sweep:
  client.learning_rate: [0.025, 0.05, 0.1]
variants:
  fedavg: {}

  fedasync: {}
  fedasync-poly0.9: {method: fedasync, training.options: {staleness: polynomial, a: 0.5, alpha: 0.9}}
  fedasync-poly0.5: {method: fedasync, training.options: {staleness: polynomial, a: 0.5, alpha: 0.5}}
  fedasync-const0.3: {method: fedasync, training.options: {staleness: constant, alpha: 0.3}}
  fedasync-const0.6: {method: fedasync, training.options: {staleness: constant, alpha: 0.6}}

  fedbuff: {}
  fedbuff-rate0.5: {method: fedbuff, training.options.rate: 0.5}
  fedbuff-rate0.25-m0.5: {method: fedbuff, training.options: {rate: 0.25, momentum: 0.5}}
  fedbuff-buffer20: {method: fedbuff, training.options.buffer: 20}
  fedbuff-buffer5-rate0.3: {method: fedbuff, training.options: {buffer: 5, rate: 0.3}}

  fedcompass: {}
  fedcompass-m0.5: {method: fedcompass, training.options.momentum: 0.5}
  fedcompass-m0.8: {method: fedcompass, training.options.momentum: 0.8}
  fedcompass-passes2: {method: fedcompass, training.options.max_passes: 2}
  fedcompass-passes2-m0.6: {method: fedcompass, training.options: {max_passes: 2, momentum: 0.6}}
