# A small language model that stands for one of 300 million weights, at 1 s a step, on eight sites
# across Europe.
network:
  backend: sim
  topology: sndlib/nobel-eu
  clients: 8
  capacity_mbps: 500
  placement: {clients: random}
  background: {load: 0}
training: {rounds: 10, target_accuracy: null, monitor: loss}
model: {wire_bytes: 1200000000}
client:
  app: flclient.workloads.language:app
  initial_arrays: flclient.workloads.language:initial_arrays
  evaluate: flclient.workloads.language:evaluate
  run_config: {rate: 0.003, steps: 500}
  step_s: 1
