# Time to target on the six scenarios, in the simulator. docs/how-to/reproduce-the-paper.md has the
# --methods of each table. A seed's target is 95% of smartflow's best three-round mean.
extends: e1-small
sweep:
  extends: [e1-small, e2-small, e3-small]
  network.background.protocol: [tcp, udp]

# Methods with no rounds of their own get a time, the same as in tuning-async.yaml. It is a third
# more than smartflow's 60 rounds take on the slowest scenario.
per_method:
  fedasync: &by-time {training.rounds: 100000, training.max_time_s: 3000}
  fedbuff: *by-time
  fedcompass: *by-time

# "searched" is the best of tuning-async.yaml for FedAvg, FedAsync and FedBuff. The others are the
# best of five settings at the scenarios' own clients' rate.
variants:
  tuned: {}
  tuned-float32: {method: tuned, training.codec: none}
  hybridflow: {}
  hybridflow-searched: &hybrid {method: hybridflow, training.options.lam: 0.7}
  smartflow: {}
  smartflow-searched: &sync
    method: smartflow
    training.strategy: {name: FedAvgM, args: {server_momentum: 0.85, server_learning_rate: 1.2}}
  smartflow-cpsat-searched: {<<: *sync, method: smartflow-cpsat}
  freecap-searched: {<<: *sync, method: freecap}
  shortest-searched: {<<: *sync, method: shortest}
  no-transfers: {<<: *sync, model.wire_bytes: 1}
  fedavg: {}
  fedavg-searched: {<<: *by-time, method: fedavg, client.learning_rate: 0.1}
  diloco: {}
  history-searched: {<<: *hybrid, method: history}
  drop-searched: {<<: *hybrid, method: drop}
  fedasync: {}
  fedasync-searched: &fedasync
    method: fedasync
    training.options: {staleness: polynomial, a: 0.5, alpha: 0.5}
    client.learning_rate: 0.1
  fedbuff-searched: &fedbuff
    method: fedbuff
    training.options: {buffer: 5, rate: 0.3}
    client.learning_rate: 0.1
  fedcompass-searched: &fedcompass
    method: fedcompass
    training.options: {max_passes: 2, momentum: 0.6}

  # The baselines with tuned's codec.
  hybridflow-int4: {<<: *hybrid, training.codec: int4}
  smartflow-int4: {<<: *sync, training.codec: int4}
  smartflow-cpsat-int4: {<<: *sync, method: smartflow-cpsat, training.codec: int4}
  freecap-int4: {<<: *sync, method: freecap, training.codec: int4}
  shortest-int4: {<<: *sync, method: shortest, training.codec: int4}
  history-int4: {<<: *hybrid, method: history, training.codec: int4}
  drop-int4: {<<: *hybrid, method: drop, training.codec: int4}
  fedasync-int4: {<<: *fedasync, training.codec: int4}
  fedbuff-int4: {<<: *fedbuff, training.codec: int4}
  fedcompass-int4: {<<: *fedcompass, training.codec: int4}

  # tuned, less one lever.
  no-whitening: {method: tuned, training.options.whiten: false}
  one-exchange: {method: tuned, training.options.exchanges: 1}
  no-stagger: {method: tuned, training.options.stagger: false}
  no-relay: {method: tuned, training.options.relay: false}
  no-split: {method: tuned, training.options.split: false}
  greedy-routes: {method: tuned, controller.scheduler: greedy}
  fedavgm-step: {method: tuned, training.strategy: {name: FedAvgM, args: {server_momentum: 0.9}}}
