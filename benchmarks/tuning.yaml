# The same small search for every method with rounds: five settings at three clients' rates, to the
# scenario's fixed target. Use seeds that no result uses. The synchronous methods learn alike, so
# smartflow's search serves all four.
extends: e1-small
target_from: null
sweep:
  client.learning_rate: [0.025, 0.05, 0.1]
variants:
  smartflow: {}
  smartflow-m0.8:
    method: smartflow
    training.strategy: {name: FedAvgM, args: {server_momentum: 0.8, server_learning_rate: 1}}
  smartflow-m0.8-rate1.5: &long-step
    method: smartflow
    training.strategy: {name: FedAvgM, args: {server_momentum: 0.8, server_learning_rate: 1.5}}
  smartflow-m0.85-rate1.2:
    method: smartflow
    training.strategy: {name: FedAvgM, args: {server_momentum: 0.85, server_learning_rate: 1.2}}
  smartflow-m0.7-rate1.5:
    method: smartflow
    training.strategy: {name: FedAvgM, args: {server_momentum: 0.7, server_learning_rate: 1.5}}

  hybridflow: {}
  hybridflow-lam0.7: {method: hybridflow, training.options.lam: 0.7}
  hybridflow-lam0.15: {method: hybridflow, training.options.lam: 0.15}
  hybridflow-a1: {method: hybridflow, training.options.a: 1}
  hybridflow-m0.8-rate1.5: {<<: *long-step, method: hybridflow}

  history: {}
  history-lam0.7: {method: history, training.options.lam: 0.7}
  history-lam0.15: {method: history, training.options.lam: 0.15}
  history-a1: {method: history, training.options.a: 1}
  history-m0.8-rate1.5: {<<: *long-step, method: history}

  drop: {}
  drop-lam0.7: {method: drop, training.options.lam: 0.7}
  drop-lam0.15: {method: drop, training.options.lam: 0.15}
  drop-lam0.5: {method: drop, training.options.lam: 0.5}
  drop-m0.8-rate1.5: {<<: *long-step, method: drop}

  tuned: {}
  tuned-rate1: {method: tuned, training.options.rate: 1}
  tuned-m0.7: {method: tuned, training.options.momentum: 0.7}
  tuned-m0.6-rate1.35: {method: tuned, training.options: {momentum: 0.6, rate: 1.35}}
  tuned-m0.87: {method: tuned, training.options.momentum: 0.87}
