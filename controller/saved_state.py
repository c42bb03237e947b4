"""What the controller keeps over a restart, and the file that it keeps it in."""

import logging
import os
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from pydantic import Field, ValidationError

from controller.config import ControllerConfig
from hybridflow_utils.files import write_atomic
from sdn_protocol.messages import Address, ClientId, DatapathId, Message

log = logging.getLogger(__name__)

Mac = Annotated[str, Field(pattern=r"^[0-9a-f]{2}(:[0-9a-f]{2}){5}$")]


class SavedState(Message):
    """The network as last seen, the installed paths, and the planner's correction factors."""

    format: Literal[1] = 1
    switches: list[DatapathId]
    links: list[tuple[DatapathId, DatapathId]]
    places: dict[Mac, tuple[DatapathId, int]]
    macs: dict[Address, Mac]
    clients: dict[ClientId, tuple[Address, Address]]
    routes: list[tuple[Address, Address, tuple[DatapathId, ...]]]
    planner: Any


def location(config: ControllerConfig) -> Path:
    """The state file. By default each endpoint has its own, so controllers never share one."""
    if config.state_file:
        return config.state_file
    scheme, _, address = config.listen.partition("://")
    if scheme == "ipc" and not address.startswith("@"):
        return Path(f"{address}.state.json")
    home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    return home / "hybridflow" / f"controller-{quote(address.replace(':', '-'), safe='')}.json"


def read(path: Path) -> SavedState | None:
    """Read the state file. A damaged one is reported and passed over."""
    try:
        return SavedState.model_validate_json(path.read_bytes())
    except FileNotFoundError:
        return None
    except (OSError, ValidationError) as error:
        log.warning("starting afresh, since %s cannot be read: %s", path, error)
        return None


def write(path: Path, state: SavedState) -> None:
    """Replace the state file. A full disk is reported and does not stop the controller."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomic(path, state.model_dump_json())
    except OSError as error:
        log.warning("cannot save the state: %s", error)
