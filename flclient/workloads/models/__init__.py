"""Bundled models. Each is called with `shape` (channels, height, width) and `classes`."""

MODELS = {
    "mlp": "flclient.workloads.models.small:mlp",
    "cnn": "flclient.workloads.models.small:cnn",
    "cnn-bn": "flclient.workloads.models.small:cnn_bn",
    "mobilenet-v3-large": "flclient.workloads.models.mobilenet:mobilenet_v3_large",
}
