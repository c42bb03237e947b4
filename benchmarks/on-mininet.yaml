# tuned against hybridflow on Mininet's E1 network, with a real payload: e1-small's CNN, widened
# until its float32 size is what crosses the links. Links are at a tenth of their rate. Payload and
# compute time shrink by a further 2.5, so that transfers take the same share of a round as in
# e1-small, and a seed's three runs take ten minutes.
extends: e1-small
target_from: null
network: {backend: mininet, capacity_mbps: 10, queue_packets: 100}
model: {wire_bytes: null, width: 251}  # 568 kB, which is 14.2 MB / 10 / 2.5
client: {compute_s: 6.68}
variants:
  hybridflow: {}
  tuned: {}
  tuned-float32: {method: tuned, training.codec: none}
