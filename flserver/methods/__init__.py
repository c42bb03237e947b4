"""The methods, by name. Looking one up imports neither Flower nor PyTorch."""

from typing import TYPE_CHECKING

from flcommon.codecs import find_codec
from flserver.config import TrainingConfig
from hybridflow_utils.config_files import validate
from hybridflow_utils.errors import InputError
from hybridflow_utils.settings import Settings, resolve

if TYPE_CHECKING:
    from flserver.methods.base import Method

METHODS = {
    "tuned": "flserver.methods.tuned:Tuned",
    "hybridflow": "flserver.methods.hybridflow:HybridFlow",
    "smartflow": "flserver.methods.synchronous:SmartFlow",
    "smartflow-cpsat": "flserver.methods.synchronous:SmartFlowCpSat",
    "shortest": "flserver.methods.synchronous:Shortest",
    "freecap": "flserver.methods.synchronous:FreeCapacity",
    "fedavg": "flserver.methods.synchronous:FedAvg",
    "diloco": "flserver.methods.diloco:DiLoCo",
    "history": "flserver.methods.history:History",
    "drop": "flserver.methods.drop:Drop",
    "fedasync": "flserver.methods.fedasync:FedAsync",
    "fedbuff": "flserver.methods.fedbuff:FedBuff",
    "fedcompass": "flserver.methods.fedcompass:FedCompass",
}


def spec(name: str) -> "type[Method]":
    """The class of a bundled method or of an import path."""
    from flserver.methods.base import Method

    kind = resolve(name, METHODS, "method")
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise InputError(f"method '{name}' is not a subclass of flserver.methods.base.Method")
    return kind


def check(name: str, config: TrainingConfig) -> Settings:
    """The method's options from `config`. Raises InputError if the two do not fit."""
    kind = spec(name)
    if config.strategy and not kind.takes_strategy:
        raise InputError(f"training.strategy: method '{name}' has its own rule and takes none")
    for path in config.own_codecs():
        find_codec(path)
    return validate(kind.Options, config.options, f"training.options of method '{name}'")
