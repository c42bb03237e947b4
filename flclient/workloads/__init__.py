"""The bundled PyTorch workloads. A site with its own app needs none of them."""
