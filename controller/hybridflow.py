"""The controller as a Ryu or os-ken application: `ryu-manager controller/hybridflow.py`.

This is only a shell. Everything that touches the service runs in the application's one event loop;
the other threads post calls to it.
"""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from controller import framework, listener, saved_state
from controller.config import ControllerConfig, load
from controller.endpoint import Endpoint
from controller.metrics import Metrics, measure
from controller.openflow.messages import ECHO
from controller.service import Service
from hybridflow_utils.errors import InputError
from sdn_protocol.messages import Message

App: Any = framework.app_class()
Event: Any = framework.load("controller.event").EventBase
events = framework.load("controller.ofp_event")
handler = framework.load("controller.handler")
hub = framework.load("lib.hub")

TICK_S = 0.05
MESSAGES = [
    events.EventOFPPacketIn,
    events.EventOFPPortStatsReply,
    events.EventOFPFlowStatsReply,
    events.EventOFPBarrierReply,
    events.EventOFPEchoReply,
    events.EventOFPPortStatus,
    events.EventOFPFlowRemoved,
    events.EventOFPErrorMsg,
]


class Call(Event):
    """Something to run in the event loop."""

    def __init__(self, action: Callable[[], object]) -> None:
        super().__init__()
        self.action = action


class HybridFlow(App):
    """Passes events to the service, and its messages to the switches."""

    OFP_VERSIONS = (framework.load("ofproto.ofproto_v1_3").OFP_VERSION,)

    def __init__(self, *args: Any, config: ControllerConfig | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        try:
            self._set_up(config or _config_under_ryu())
        except InputError as error:
            if config:
                raise
            print(f"error: {error}", file=sys.stderr)  # ryu-manager would show a traceback
            sys.exit(2)

    def _set_up(self, config: ControllerConfig) -> None:
        framework.prepare_threads()
        listener.configure(config)
        state_file = saved_state.location(config)
        save = partial(saved_state.write, state_file)
        self._service = Service(
            config, time.monotonic(), self._offload, save, saved_state.read(state_file)
        )
        self._datapaths: dict[int, Any] = {}
        self._endpoint = Endpoint(config)
        self._metrics = Metrics(
            lambda: self._wait_for(lambda give: give(list(measure(self._service))))
        )
        if config.metrics_port:
            self._metrics.serve(config.metrics_host, config.metrics_port)
        self.register_handler(Call, self._on_call)
        self.logger.info("answering on %s with the %s scheduler", config.listen, config.scheduler)

    def start(self) -> None:
        """Start the event loop, the clock and the ZeroMQ endpoint."""
        super().start()
        hub.spawn(self._run_timer)
        hub.spawn(self._endpoint.authenticate)
        hub.spawn(self._endpoint.serve, self._answer)

    @handler.set_ev_cls(
        events.EventOFPStateChange, [handler.MAIN_DISPATCHER, handler.DEAD_DISPATCHER]
    )
    def _on_state(self, event: Any) -> None:
        datapath = event.datapath
        if event.state == handler.MAIN_DISPATCHER:
            if replaced := self._datapaths.get(datapath.id):
                hub.spawn(replaced.close)  # it posts an event, which this loop must not wait for
            self._datapaths[datapath.id] = datapath
            self._service.fabric.connect(datapath.id, list(datapath.ports.values()))
        elif self._is_current(datapath):
            del self._datapaths[datapath.id]
            self._service.fabric.disconnect(datapath.id)
        self._flush()

    @handler.set_ev_cls(MESSAGES, handler.MAIN_DISPATCHER)
    def _on_message(self, event: Any) -> None:
        datapath = event.msg.datapath
        if self._is_current(datapath):
            self._service.fabric.receive(datapath.id, event.msg, time.monotonic())
            self._flush()

    def _is_current(self, datapath: Any) -> bool:
        """Whether no later connection of the same switch has replaced this one."""
        return self._datapaths.get(datapath.id) is datapath

    def _on_call(self, event: Call) -> None:
        event.action()
        self._flush()

    def _flush(self) -> None:
        self._service.advance(time.monotonic())
        for dpid, batch in self._service.fabric.drain().items():
            self._datapaths[dpid].send(batch)

    def _post(self, action: Callable[[], object]) -> None:
        self.send_event(self.name, Call(action))

    def _wait_for(self, action: Callable[[Callable[[Any], None]], None]) -> Any:
        """Run `action` in the event loop, and wait for the value that it gives to its argument."""
        results = hub.Queue()
        self._post(partial(action, results.put))
        return results.get()

    def _answer(self, data: bytes) -> Message:
        with self._metrics.request_seconds.time():
            return self._wait_for(partial(self._service.submit, data))

    def _run_timer(self) -> None:
        def tick(done: Callable[[None], None]) -> None:
            done(None)  # ticks wait their turn, and so cannot pile up behind a busy loop
            for datapath in self._datapaths.values():
                if datapath.socket.fileno() < 0:  # os-ken reports it only once a send has failed
                    datapath.send(ECHO)
            self._service.tick(time.monotonic())

        while self.is_active:
            self._wait_for(tick)
            hub.sleep(TICK_S)

    def _offload(self, work: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                self._post(partial(future.set_result, framework.run_in_thread(work)))
            except Exception as error:
                self._post(partial(future.set_exception, error))

        hub.spawn(run)
        return future


def _config_under_ryu() -> ControllerConfig:
    """Read HYBRIDFLOW_CONFIG. A user's scheduler may lie beside it, or in the working folder."""
    sys.path += [str(Path.cwd()), str(Path(os.environ.get("HYBRIDFLOW_CONFIG", "")).parent)]
    return load()
