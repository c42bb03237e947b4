"""The server's view of one site whose app may declare its training loop. No I/O."""

from dataclasses import dataclass, field

from flwr.app import Array, ArrayRecord, Message, RecordDict

from flcommon.records import array_bytes
from flcommon.sync import CODED, SYNC, Declaration, Fragment, Turn
from flserver.sync.exchange import Exchange
from flserver.sync.schedule import Link, Schedule


@dataclass
class Call:
    """A task of the site's, until the app replies."""

    #: The task without its content.
    task: Message
    began_s: float
    #: Whether it pauses for turns.
    pauses: bool
    #: The steps that have been due, those that it has been allowed, and those that it has taken.
    due: float = 0.0
    allowed: int = 1
    taken: int = 0
    download_s: float | None = None
    compute_s: float = 0.0
    #: Of the reply, if the call never paused.
    upload_s: float | None = None


@dataclass(frozen=True)
class Asked:
    """A turn, or a task, that the site has yet to answer."""

    size_bytes: int
    is_task: bool = False
    number: int = 0
    upload: Fragment = field(default_factory=Fragment)
    exchange: Exchange | None = None


@dataclass
class Replica:
    """What the site's copy of the model holds, and what it has yet to be told."""

    #: The arrays that it was last sent whole.
    sent: dict[str, Array]
    turns: int = 0
    results: list[tuple[Fragment, Array]] = field(default_factory=list)
    results_bytes: int = 0
    #: Whether steps were dropped that it lacks. It can still send its change.
    outdated: bool = False
    #: Its uploads by turn: until they are settled, and then until it is told.
    pending: dict[int, Fragment] = field(default_factory=dict)
    committed: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)

    def lacks_less_than(self, whole: ArrayRecord) -> bool:
        return not self.outdated and self.results_bytes < array_bytes(whole)

    def settle(self, number: int, committed: bool) -> None:
        del self.pending[number]
        (self.committed if committed else self.aborted).append(number)

    def add_turn(self, content: RecordDict, **fields: object) -> None:
        """Make a message the site's next turn."""
        self.turns += 1
        turn = Turn.model_construct(
            number=self.turns,
            results=[fragment for fragment, _ in self.results],
            committed=self.committed,
            aborted=self.aborted,
            **fields,  # type: ignore[arg-type]
        )
        content[SYNC] = turn.record()
        content[CODED] = ArrayRecord({str(n): data for n, (_, data) in enumerate(self.results)})
        self.results, self.results_bytes, self.committed, self.aborted = [], 0, [], []
        if turn.upload.pieces:
            self.pending[self.turns] = turn.upload


@dataclass(eq=False)
class Member:
    name: str
    node: int
    #: From its last merged reply; and the round that merged it.
    declaration: Declaration = field(default_factory=Declaration)
    examples: float = 0.0
    merged_in: int = 0
    #: The compute times of its last two calls. A first call also loads the app.
    calls_s: tuple[float, ...] = ()
    #: The share of its call that it gets through in a round.
    pace: float = 1.0
    replica: Replica | None = None
    call: Call | None = None
    asked: dict[str, Asked] = field(default_factory=dict)
    #: Counts its uploads that no exchange waits for, so that they go round the fragments.
    late_uploads: int = 0
    down: Link = field(default_factory=Link)
    up: Link = field(default_factory=Link)
    #: The bytes of its turns that no task's row has yet, down and up.
    unbooked: tuple[int, int] = (0, 0)

    @property
    def takes_turns(self) -> bool:
        return bool(self.replica and self.declaration.kept and (not self.call or self.call.pauses))

    @property
    def open_turns(self) -> int:
        return sum(not asked.is_task for asked in self.asked.values())

    def next_steps(self, turns: int) -> int:
        """The steps of its next turn, where a round has that many turns."""
        if not (call := self.call):
            return 0
        call.due += self.pace * self.declaration.steps / turns
        # A loop shows that it has ended only when it is allowed another step.
        least = int(call.allowed == self.declaration.steps and call.due > call.allowed + 1e-6)
        steps = max(int(call.due + 1e-6) - call.allowed, least)
        call.allowed += steps
        return steps

    def trains_on(self, schedule: Schedule) -> bool:
        """Whether its call is expected to go on, so that its next turn should ask for a fragment.

        If sites train meanwhile, the last turn's would only hold up the reply.
        """
        steps = self.declaration.steps
        last = steps - (steps / schedule.turns if schedule.window > 1 else 0)
        return bool(self.call and (self.call.due < last - 1e-6 or self.call.taken > steps))
