"""Runs a site's app: through the codec, and in turns where its training loop is declared."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flwr.app import ArrayRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from flclient.call import Call, Weights, current_call
from flclient.codec_mod import codec_mod
from flclient.declaration import keep_changes, trained_names
from flclient.replica import Replica
from flcommon import flower_internals
from flcommon.codecs.header import NEEDS_WHOLE_MODEL
from flcommon.records import copy_of, model_key, to_record
from flcommon.sync import CODED, DECLARED, SYNC, UPLOAD, Declaration, Invitation, Progress, Turn

log = logging.getLogger(__name__)

#: Sends a reply from inside the app's call, and waits for the next message. None ends the run.
Talk = Callable[[Message], Message | None]


class _Interrupted(BaseException):
    """The server has given the app's call up, and sent this in place of its next turn."""

    def __init__(self, message: Message | None) -> None:
        self.message = message


class _BadTurn(BaseException):
    """A turn that the site cannot take. It ends the call, whatever errors the loop catches."""


class Host:
    def __init__(self, app: ClientAppCallable, context: Context) -> None:
        self.context, self.replica = context, Replica()
        self._app = app
        self._declared = Declaration()
        #: The message to answer; its turn, if it is one; and when and at which step that began.
        self._message: Message
        self._turn: Turn | None = None
        self._began_s, self._first_step = 0.0, 0
        self._call: Call | None = None

    def answer(self, message: Message, talk: Talk = lambda _: None) -> Message | None:
        """Run a task or a turn, with a failure as an error reply.

        A call that pauses goes on by `talk`, and the reply is then to the last message from that.
        None if `talk` has ended the run.
        """
        while True:
            try:
                return self._answer(message, talk)
            except _Interrupted as interruption:
                self.replica = Replica()
                if interruption.message is None:
                    return None
                log.warning("the server has ended the app's call")
                message = interruption.message

    def _answer(self, message: Message, talk: Talk) -> Message:
        try:
            if not self._begin(message):
                return flower_internals.declined_reply(message, NEEDS_WHOLE_MODEL)
            if self._turn and not message.content:
                return self._reply(RecordDict(), ended=False)
            reply = codec_mod(message, self.context, partial(self._run, talk))
            if reply.has_error():
                return Message(reply.error, reply_to=self._message)
            return self._reply(reply.content, ended=True) if self._turn else reply
        except (Exception, _BadTurn) as error:
            cause = error.__cause__ if isinstance(error, _BadTurn) else error
            reason = f"{type(cause).__name__}: {cause}"
            if flower_internals.lacks_handler(reason):  # An app need not evaluate.
                log.info("%s", error)
            else:
                log.exception("the client app failed")
            return flower_internals.failed_reply(self._message, reason)
        finally:
            self._call = None
            del self._message

    def _begin(self, message: Message) -> bool:
        """Take a message's turn out of it. Return False if that does not follow the last one."""
        self._message, self._began_s = message, time.monotonic()
        self._first_step = self._call.steps if self._call else 0
        turn = self._turn = Turn.pop(message.content, SYNC)
        if turn is None or turn.number == 0:
            return True
        if turn.number != self.replica.turn + 1:
            return False
        self.replica.turn = turn.number
        coded = message.content.pop(CODED)
        assert isinstance(coded, ArrayRecord)
        self.replica.apply(turn, coded)
        return True

    def _reply(self, content: RecordDict, ended: bool) -> Message:
        assert self._turn
        steps = self._call.steps - self._first_step if self._call else 0
        content = RecordDict(dict(content))
        if self._turn.upload.pieces:
            content[CODED] = to_record({UPLOAD: self.replica.upload(self._turn.upload)})
        content[SYNC] = progress = Progress(steps=steps, ended=ended).record()
        progress["seconds"] = time.monotonic() - self._began_s
        return Message(content, reply_to=self._message)

    def _pause(self, talk: Talk, weights: Weights) -> None:
        """Answer turns until one lets the loop go on."""
        call = self._call
        assert call
        live = self._declared.kept.intersection(call.trained, weights)
        try:
            self.replica.pause(weights, live)
            while True:
                message = talk(self._reply(RecordDict(), ended=False))
                if message is None or message.content.keys() != {SYNC, CODED}:
                    raise _Interrupted(message)
                if not self._begin(message):
                    raise ValueError("a turn of the server's is missing")
                assert self._turn
                if self._turn.steps:
                    call.pause_at = call.steps + self._turn.steps
                    return
        except Exception as error:
            raise _BadTurn from error
        finally:
            self.replica.pause({}, frozenset())

    def _run(self, talk: Talk, message: Message, context: Context) -> Message:
        """Call the app with a whole model, and add what it declared to its reply."""
        content, turn = message.content, self._turn
        invitation = Invitation.pop(content, DECLARED)
        if turn and turn.names is not None:
            key = model_key(content, None)
            self.replica.store(content.array_records[key])
            content[key] = self.replica.record(turn.names, to_train=bool(invitation))
        elif invitation:
            self.replica = Replica()
        given = copy_of(content.array_records[invitation.key]) if invitation else ArrayRecord()
        shapes = {name: tuple(each.shape) for name, each in given.items() if "float" in each.dtype}
        call = self._call = Call(partial(self._pause, talk), shapes)
        if invitation is None:
            return self._call_app(message, context)
        replica, before = self.replica, self._declared
        if invitation.keep:
            if not replica.turn:
                replica.store(copy_of(given))
            call.copy_from = 1
            if turn and before.pauses:
                call.pause_at, call.copy_from = turn.steps, before.steps
        replica.lag = {}
        try:
            reply = self._call_app(message, context)
            self._declared = Declaration()
            with suppress(ValueError):  # What is no model goes as it is, for the server to refuse.
                if reply.has_content() and (call.trained or call.steps or before.kept):
                    self._declare(reply, invitation, given, before)
        finally:
            replica.lag = None
        if not self._declared.kept:
            self.replica = Replica()
        return reply

    def _declare(
        self, reply: Message, invitation: Invitation, given: ArrayRecord, before: Declaration
    ) -> None:
        assert self._call
        content = reply.content = reply.content.copy()
        key = model_key(content, invitation.key)
        trained = content[key] = copy_of(content.array_records[key])
        if invitation.keep:
            kept = before.kept if self.replica.turn else frozenset()
            self._declared = keep_changes(self._call, self.replica, given, trained, kept)
        else:
            self._declared = Declaration(trained=trained_names(self._call, given, trained))
        content[DECLARED] = self._declared.record()

    def _call_app(self, message: Message, context: Context) -> Message:
        token = current_call.set(self._call)
        try:
            reply = self._app(message, context)
        finally:
            current_call.reset(token)
        if not isinstance(reply, Message):
            raise TypeError(f"the app returned {type(reply).__name__}, not a Message")
        return reply
