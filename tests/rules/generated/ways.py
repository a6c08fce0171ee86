"""A drawn model through the public API: padded, merged, tiled, streamed and exported.

Each way returns words for a run to count, which say whether its fast path was taken.
"""

import tempfile
import warnings
from functools import cached_property
from pathlib import Path

import numpy as np

import dynshape
from tests.rules.generated.decoders import Chat
from tests.rules.generated.providers import Device
from tests.rules.generated.undefined import amplifies_rounding, has_memory, is_unusable
from tests.rules.harness import REJECTIONS, Replanned, agree, assert_same, poison

_MERGED_REQUESTS = 6


class Ways:
    def __init__(self, trial, device=None):
        self.trial, self.g, self.rng = trial, trial.g, trial.rng
        self.device = device or Device()
        self.names = [output.name for output in trial.model.graph.output]

    def check(self, *ways):
        trial = self.trial
        if trial.is_random or has_memory(trial.model) or not all(self._oracles):
            return {"invalid"}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", dynshape.DynshapeWarning)
            try:
                return set().union(*(way(self) for way in ways))
            except (dynshape.ProviderError, *REJECTIONS):
                if self.device.runs_frozen(trial.model, self.g.feeds(self.g.bucket, self.rng)):
                    raise
                return {"refused unpadded"}

    def padded(self):
        cases = self._cases(self.trial.request(self.g.bucket), *self._requests(3))
        if not cases or not (session := self._session(self._dims(self.g.bucket))):
            return set()
        for feeds, answers in cases:
            self._judge(session.run(self.names, feeds), feeds, answers, "padded")
        return {"served", *["one graph"] * _took_one_graph(session)}

    def merged(self):
        """Each request gets its own answer, whatever its neighbours hold."""
        if len(cases := self._cases(*self._requests(_MERGED_REQUESTS))) < 2:
            return set()
        # A bucket holds about three requests, or one where the model has a limit.
        roomy, form = {n: 3 * most for n, most in self.g.bucket.items()}, {"overflow": "grow"}
        session = self._session(self._dims(roomy), merge=True, **form)
        if not (session := session or self._session(self._dims(self.g.bucket), merge=True, **form)):
            return set()
        # Nothing is asked of the answer to this one, which onnxruntime may leave undefined.
        wild = {
            name: poison(self.rng, x.shape, x.dtype) if x.dtype.kind == "f" else x
            for name, x in cases[-1][0].items()
        }
        neighbours = [wild] if self.g.chance(0.5) and self._answers(wild) else []
        results = session.run_many(self.names, [*(feeds for feeds, _ in cases), *neighbours])
        for (feeds, answers), got in zip(cases, results, strict=False):
            self._judge(got, feeds, answers, "merged")
        return {"merged" if _runs(session) < len(cases) else "in turn"}

    def tiled(self, name=None):
        """Requests of several buckets along one dim are answered rightly, or refused."""
        if not (name := name or self.trial.any_dim()):
            return set()
        most = max(self.g.bucket[name], int(self.rng.integers(8, 20)))
        bucket = self.g.bucket | {name: most + most % 2}
        lengths = self.rng.integers(most + 2, 4 * most, 3)
        cases = self._cases(*(self.trial.request(bucket | {name: int(n)}) for n in lengths))
        if not cases or not (session := self._session(self._dims(bucket))):
            return set()
        for feeds, answers in cases[:2]:
            try:
                got = session.run(self.names, feeds)
            except dynshape.ShapeError:
                return {"too large"}
            self._judge(got, feeds, answers, f"in tiles of {bucket}")
        return (
            {"tiled"} if _took_no_graph_above(session, self.trial.by_input_dim(bucket)) else set()
        )

    def exported(self):
        """Plain onnxruntime runs the file. It may fail a request, but must not crop one."""
        requests = [self.trial.request(self.g.bucket), *self._requests(2)]
        if name := self.trial.any_dim():
            requests.append(self.trial.request(self.g.bucket | {name: 2 * self.g.bucket[name]}))
        if not (cases := self._cases(*requests)):
            return set()
        with tempfile.TemporaryDirectory() as folder:
            path, dims = str(Path(folder, "padded.onnx")), self._dims(self.g.bucket)
            try:
                dynshape.export(self.trial.model.SerializeToString(), path, dims=dims)
            except (dynshape.UnsafePaddingError, dynshape.ConfigError, dynshape.ShapeError):
                return {"not exported"}
            session, seen = self.device.plain(path), set()
        for feeds, answers in cases:
            try:
                got = session.run(self.names, feeds)
            except REJECTIONS:
                continue
            self._judge(got, feeds, answers, f"exported at {dims}")
            seen.add("exported")
        return seen

    def streamed(self):
        """A stream equals onnxruntime fed its own state, also for a prompt above the bucket."""
        g, most, seen = self.g, self.g.bucket["n"], set()
        if not (session := self._chat_session()):
            return set()
        chat = Chat(g, session.stream(), int(self.rng.integers(1, g.bucket["k"] + 1)), self.rng)
        for count in g.sample([most, most - 1, 1, 1, 2 * most + 1, 3 * most], 5):
            if not (answers := self._answers((feeds := chat.feeds(count)) | chat.state)):
                continue
            try:
                results = chat.stream.run(self._fresh, feeds)
            except dynshape.ShapeError:
                if count <= most:
                    raise
                continue
            self._judge_step(chat, feeds, results, answers)
            seen.add("streamed")
            if count > most and _took_no_graph_above(session, {"n": most}):
                seen.add("in pieces")
            if g.chance(0.3):
                seen |= g.choice(chat.select, chat.truncate)()
        return seen

    def streamed_together(self):
        """Streams of different lengths take their steps in one call."""
        g, seen = self.g, set()
        if not (session := self._chat_session(merge=True)):
            return set()
        chats = [Chat(g, session.stream(), 1, self.rng) for _ in range(3)]
        for counts in ([g.integer(1, g.bucket["n"]) for _ in chats], [1, 1, 1], [1, 2, 1]):
            feeds = [chat.feeds(count) for chat, count in zip(chats, counts, strict=True)]
            answers = [self._answers(own | c.state) for own, c in zip(feeds, chats, strict=True)]
            if not all(answers):
                break
            before = _runs(session)
            results = session.run_many(self._fresh, feeds, streams=[c.stream for c in chats])
            for step in zip(chats, feeds, results, answers, strict=True):
                self._judge_step(*step)
            seen |= {"shared steps"} if _runs(session) - before < len(chats) else set()
        return seen

    @cached_property
    def _fresh(self):
        """The outputs that are not state."""
        kept = [each.output for each in self.g.state.values()]
        return [name for name in self.names if name not in kept]

    def _chat_session(self, **keywords):
        g = self.g
        dims = {name: g.bucket[name] for name in "mk" if name in g.dims.values()}
        dims |= {"n": [1, g.bucket["n"]]}
        pairs = {name: each.output for name, each in g.state.items()}
        return self._session(dims, state=pairs, **keywords)

    def _judge_step(self, chat, feeds, results, answers):
        got, state = dict(zip(self._fresh, results, strict=True)), chat.stream.state
        got |= {self.g.state[name].output: x for name, x in state.items()}
        self._judge([got[name] for name in self.names], feeds | chat.state, answers, "streamed")
        chat.state, chat.length = state, chat.length + next(iter(feeds.values())).shape[1]

    @cached_property
    def _oracles(self):
        return [self.trial.oracle(self.trial.model, optimized) for optimized in (True, False)]

    def _answers(self, feeds):
        """onnxruntime's with its optimiser on and off, which are both right. None if one fails."""
        answers = [oracle(feeds) for oracle in self._oracles]
        is_sound = all(answers) and not any(isinstance(each, Replanned) for each in answers)
        return answers if is_sound else None

    def _requests(self, count):
        return [self.trial.any_request() for _ in range(count)]

    def _cases(self, *requests):
        """The feeds and answers of those that onnxruntime answers."""
        sound = (each.feeds for each in requests if each and each.expected and each.is_defined)
        return [(feeds, answers) for feeds in sound if (answers := self._answers(feeds))]

    def _dims(self, bucket):
        """A name that an input has twice sets both of its axes."""
        sizes = self.trial.by_input_dim(bucket)
        return {name: max(size, 1) for name, size in sizes.items() if ":" not in name}

    def _session(self, dims, **keywords):
        try:
            return self.device.session(self.trial.model, dims=dims, **keywords)
        except dynshape.ConfigError as error:
            if not is_unusable(error):
                raise
            return None

    def _judge(self, got, feeds, answers, label):
        label += f", for {[x.shape for x in feeds.values()]}"
        for name, y in zip(self.names, got, strict=True):
            rights = [answer[name] for answer in answers]
            if any(agree({name: y}, {name: x}, self.device.tolerance) for x in rights):
                continue
            if not self._is_excused(name, y, rights, feeds):
                assert_same(y, rights[0], f"{name}, {label}", self.device.tolerance)

    def _is_excused(self, name, y, rights, feeds):
        """Whether rounding or the provider explains why `y` is neither of the right answers."""
        on, off = rights
        if self.device.is_as_wrong(self.trial.model, feeds, name, y, on):
            return True
        if not isinstance(y, np.ndarray) or (y.dtype, y.shape) != (on.dtype, on.shape):
            return False
        if y.dtype.kind == "f" and np.isfinite(on).all() and not np.isfinite(y).all():
            return False
        if y.dtype.kind == "f" and self.g.step and on.shape == off.shape:
            # A fused kernel may round one step the other way, and only some of them may be fused.
            leeway = 2 * np.abs(on - off).max() + 1.01 * self.g.step
            if np.abs(y - on).max() <= leeway:
                return True
        every = self.trial.inner(feeds)
        return bool(every) and amplifies_rounding(self.trial.exposed, feeds, every, self.device.eps)


def _runs(session):
    stats = session.stats()
    return stats.cpu_runs + sum(bucket.runs for bucket in stats.buckets)


def _took_one_graph(session):
    stats = session.stats()
    return stats.compiles == 1 and not stats.cpu_runs


def _took_no_graph_above(session, bucket):
    stats = session.stats()
    sizes = (pair for each in stats.buckets for pair in each.sizes.items())
    return not stats.cpu_runs and all(size <= bucket.get(name, size) for name, size in sizes)
