# Accuracy after all rounds, with no target. results.csv has each run's best_accuracy.
extends: e1-small
target_from: null
training: {target_accuracy: null}
sweep:
  data.classes_per_client: [7, 3]
  model.name: [cnn, cnn-bn]
variants:
  smartflow: {}
  tuned: {}
