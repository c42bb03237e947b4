"""HybridFLow without stage 2."""

from typing import Any

from flserver.aggregation.late_updates import DropLate
from flserver.methods.hybridflow import HybridFlow


class Drop(HybridFlow):
    """Splits as the paper does, and throws late updates away."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.late = DropLate()
