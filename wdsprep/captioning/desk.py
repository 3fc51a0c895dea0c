"""One rank's work for one captioner: workers --questions--> model --answers--> a file for each unit.

The questions of many units are with the model at once, and their answers come back in any order.
"""

import queue
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool

from wdsprep.captioning.store import Store
from wdsprep.captioning.verdict import Verdict
from wdsprep.encoders.captioner.answers import Answer, Fault, Question
from wdsprep.encoders.captioner.base import Captioner
from wdsprep.errors import UsageError
from wdsprep.jobs.tally import Tally
from wdsprep.pipeline.dispatcher import Dispatcher
from wdsprep.pipeline.stages.ask import Questions
from wdsprep.records import Begin, End, Event, Task

_ATTEMPTS = 3
_SAVE_SECONDS = 60  # a kill loses at most so much of a unit's answers
_WAIT_SECONDS = 0.2


@dataclass(eq=False)
class _OpenUnit:
    task: Task
    answers: dict[str, Answer]  # by identity
    asked: set[str] = field(default_factory=set)  # in this run
    in_flight: int = 0  # calls
    to_ask_again: dict[int, list[Question]] = field(default_factory=lambda: defaultdict(list))  # by attempt
    end: End | None = None
    saved_at: float = field(default_factory=time.monotonic)
    # Of its latest reading:
    met: int = 0  # samples that passed what could be checked
    sure: int = 0  # those of them that came before the first one with no answer yet
    share_read: float = 0.0
    # For the display:
    written: int = 0
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def progress(self) -> float:
        return self.share_read * (self.written / len(self.asked) if self.asked else 1)

    @property
    def is_answered(self) -> bool:
        return bool(self.end) and not self.in_flight


_Outcome = tuple[_OpenUnit, Sequence[Question], int, list[Answer] | BaseException]


class Desk:
    def __init__(self, model: Callable[[], Captioner], store: Store, verdict: Verdict, tally: Tally) -> None:
        """`model` is called only when there is a question. `verdict` lasts as long as the model."""
        self._model, self._store, self._verdict, self._tally = model, store, verdict, tally
        self._units: dict[int, _OpenUnit] = {}
        self._outcomes = queue.SimpleQueue[_Outcome]()
        self._pool: ThreadPool | None = None  # its threads are daemons, so a server that hangs cannot hold up the exit
        self._calls, self._most_calls = 0, 1
        self.text_decides = False  # whether a sample is kept may depend on its answer

    def run(self, dispatcher: Dispatcher, tasks: Mapping[int, Task], must_stop: Callable[[], bool]) -> None:
        """Raises Outage or UsageError. Whatever ends it, the captions so far are saved."""
        try:
            while (self._calls or not dispatcher.is_over) and not must_stop():
                takes_more = self._calls < self._most_calls and not dispatcher.is_over
                if takes_more and (event := dispatcher.next_event(prefer=lambda unit: True)):
                    self._follow(event, tasks, dispatcher)
                self._collect(0 if takes_more else _WAIT_SECONDS)
                self._save_what_is_due()
            if not must_stop():
                self._verdict.conclude()
                self._save_what_is_due(is_over=True)
        finally:
            if self._pool:
                self._pool.terminate()
            self._save_the_rest()

    def _follow(self, event: Event, tasks: Mapping[int, Task], dispatcher: Dispatcher) -> None:
        if event.unit not in self._units:
            task = tasks[event.unit]
            self._units[event.unit] = _OpenUnit(task, self._store.answers(task.unit))
            with self._tally.lock:
                self._tally.unfinished.add(self._units[event.unit])
        unit = self._units[event.unit]
        if isinstance(event, Begin):  # if it starts over, its answers so far still hold
            unit.met = unit.sure = 0
            unit.skipped = Counter()
        elif isinstance(event, Questions):
            if event.keys:
                dispatcher.release(event)
            self._take(unit, event)
        elif isinstance(event, End):
            if event.ends_job and event.failure:
                raise UsageError(event.failure.error)
            unit.end = event
            self._ask_again(unit)

    def _take(self, unit: _OpenUnit, batch: Questions) -> None:
        if unit.sure == unit.met:
            unit.sure += batch.known_first
        unit.met, unit.share_read = unit.met + len(batch.keys), batch.progress
        unit.skipped += Counter(skip.reason for skip in batch.skips)
        unit.answers |= batch.known
        self._verdict.note_known(batch.known.values())
        new = {x.identity: x for x in batch.questions if x.identity not in unit.asked}
        unit.asked.update(new)
        if new:
            self._submit(unit, list(new.values()), attempt=0)

    def _submit(self, unit: _OpenUnit, questions: Sequence[Question], attempt: int) -> None:
        model = self._model()
        if not self._pool:
            self._pool = ThreadPool(model.at_once)
            self._most_calls = model.at_once + model.at_once // 4 + 1  # a few wait, so that no thread has to

        def call(batch: Sequence[Question]) -> None:
            try:
                self._outcomes.put((unit, batch, attempt, model.answer(batch, attempt)))
            except BaseException as error:
                self._outcomes.put((unit, batch, attempt, error))

        for start in range(0, len(questions), model.batch_size):
            self._calls, unit.in_flight = self._calls + 1, unit.in_flight + 1
            self._pool.apply_async(call, [questions[start : start + model.batch_size]])

    def _collect(self, seconds: float) -> None:
        """Waits that long for the first outcome."""
        while True:
            try:
                unit, questions, attempt, answers = self._outcomes.get(timeout=seconds)
            except queue.Empty:
                return
            if isinstance(answers, BaseException):
                raise answers
            self._calls, unit.in_flight, seconds = self._calls - 1, unit.in_flight - 1, 0
            for question, answer in zip(questions, answers, strict=True):
                self._file(unit, question, answer, attempt)
            self._verdict.check()
            self._ask_again(unit)

    def _file(self, unit: _OpenUnit, question: Question, answer: Answer, attempt: int) -> None:
        if answer.fault and answer.fault != Fault.REFUSED and attempt + 1 < _ATTEMPTS:
            unit.to_ask_again[attempt + 1].append(question)
            return
        unit.answers[question.identity] = answer
        unit.written += 1
        self._verdict.note(question, answer)

    def _ask_again(self, unit: _OpenUnit) -> None:
        """A small batch takes a device as long as a full one, so they wait for each other until the unit's end."""
        for attempt in sorted(unit.to_ask_again):
            if unit.is_answered or len(unit.to_ask_again[attempt]) >= self._model().batch_size:
                self._submit(unit, unit.to_ask_again.pop(attempt), attempt)

    def _save_what_is_due(self, is_over: bool = False) -> None:
        """While most answers are no captions, no unit is finished: the job may yet stop for that."""
        for unit in list(self._units.values()):
            if unit.is_answered and (is_over or not self._verdict.is_in_doubt):
                self._finish(unit)
            elif time.monotonic() - unit.saved_at > _SAVE_SECONDS:
                self._save_captions(unit)

    def _finish(self, unit: _OpenUnit) -> None:
        """A source's failure is left to the ordinary pass, which meets it too, and knows what may be given up."""
        task, end = unit.task, unit.end
        assert end
        if end.failure:
            self._store.save_part(task.unit, unit.answers)
        elif task.cap:
            kept = unit.sure if self.text_decides else unit.met
            self._store.save_part(task.unit, unit.answers, kept, is_all=kept == unit.met and not end.partial)
        else:
            self._store.save_whole(task.unit, unit.answers)
        del self._units[task.unit.index]
        with self._tally.lock:
            self._tally.unfinished.discard(unit)
            self._tally.written += unit.written
            self._tally.skipped += unit.skipped
            self._tally.units += 1

    def _save_captions(self, unit: _OpenUnit) -> None:
        """Of a unit that is not finished. Its faults of this run are left out, so the next run tries those again."""
        answers = {identity: x for identity, x in unit.answers.items() if x.text or identity not in unit.asked}
        if answers.keys() & unit.asked:
            self._store.save_part(unit.task.unit, answers)
        unit.saved_at = time.monotonic()

    def _save_the_rest(self) -> None:
        while not self._outcomes.empty():
            unit, questions, _, answers = self._outcomes.get()
            if isinstance(answers, list):
                unit.answers |= {x.identity: answer for x, answer in zip(questions, answers, strict=True)}
        for unit in self._units.values():
            self._save_captions(unit)
            with self._tally.lock:
                self._tally.unfinished.discard(unit)
