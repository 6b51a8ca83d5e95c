"""Judges a next-item model before it is published, by how high it ranks what users went on to."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from longtail.bundle.directory import BundleManifest
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch, Doubles, Ints
from longtail.data.context.catalogue import Events
from longtail.data.context.events import items_before
from longtail.evaluation.model import ranker_of
from longtail.evaluation.ranking import ranks_of
from longtail.models.next_item import NextItemModel
from longtail.models.recommender import Recommender
from longtail.serving.retrieval.ranker import Ranker
from longtail.training.inputs.sequences import rows_of
from longtail.training.publishing.gate import Gate, Probe
from longtail.training.publishing.ranking import Objection
from longtail.training.publishing.served import FEWEST_ROWS

_VALIDATION_EVENTS, _KEPT_EVENTS, _WINDOW_ROWS = 2048, 256, 4096
_LOSS, _DRIFT = 0.05, 0.2  # Shares of the NDCG.
_ALIKE, _TOP, _FEWEST_EVENTS = 0.8, 10, 50


class _Judged(NamedTuple):
    """Events, and (B, 2) ranks of their items from before they were learned: see `ranks_of`."""

    rows: Batch
    ranks: Doubles

    def thinned(self, most: int) -> "_Judged":
        every = max(math.ceil(len(self.rows) / most), 1)
        return _Judged(self.rows[::every], self.ranks[::every])

    @property
    def beats_popularity(self) -> bool:
        return _falls_short(self.ranks[:, 1], self.ranks[:, 0], 0)


class NextItemGate(Gate):
    """Compares the NDCG at any depth with that of a good model, on the same events.

    Only the leader ranks, while the other ranks serve its lookups.
    """

    _model: NextItemModel
    _own_events: str

    def __init__(self, config: ResolvedConfig, model: Recommender, spill: str) -> None:
        super().__init__(config, model, spill)
        self._good: list[_Judged] = []

    def harm(self) -> Objection | None:
        return self._on_leader(self._harm)

    def objection(self, probe: Probe) -> Objection | None:
        self._ranks.run_on_leader(self._measure)
        return self._on_leader(lambda ranker: self._harm(ranker) or self._against(ranker))

    def _measure(self) -> None:
        if len(ranks := self._unseen_ranks()):
            self.ndcg = {self._model.item: float((_gains(ranks) * (ranks <= _TOP)).mean())}

    def _unseen_ranks(self) -> Doubles:
        """Gives the ranks of the latest events, from before the model learned them."""
        raise NotImplementedError

    def _newest(self, ranker: Ranker) -> tuple[_Judged | None, Doubles]:
        """Gives the latest events, and the ranks that stand for the model on them."""
        raise NotImplementedError

    def _may_be_good(self, newest: BundleManifest) -> bool:
        return True

    def _on_leader(self, judge: Callable[[Ranker], Objection | None]) -> Objection | None:
        verdict = self._ranks.run_on_leader(
            lambda: judge(ranker_of(self._model)) if self._good or self._served else None
        )
        return Objection(*verdict) if verdict else None

    def _served_ranker(self) -> Ranker | None:
        return self._served.ranker(self._model.item) if self._served else None

    def _telling(self, rows: Batch) -> Ints:
        """Finds the rows that have a history. For the others, any model lists the popular items."""
        return np.flatnonzero(np.diff(self._model.events_of(rows).offsets))

    def _rank(self, ranker: Ranker, rows: Batch) -> Doubles:
        return ranks_of(ranker, self._model.events_of(rows))

    def _harm(self, ranker: Ranker, allowed: float = _LOSS) -> Objection | None:
        for rows, before in reversed(self._good):
            now = self._rank(ranker, rows)[:, 0]
            kept = np.isfinite(now)  # An eviction is no harm.
            if _falls_short(now[kept], before[kept, 0], allowed):
                return _objection(now[kept], before[kept, 0], self._own_events, "a good model's")
        return None

    def _against(self, ranker: Ranker) -> Objection | None:
        """Objects unless it may replace a version that this process did not publish."""
        if (served := self._served_ranker()) is None:
            return None
        latest, ours = self._newest(ranker)
        events = self._model.events_of(latest.rows) if latest else None
        if events and len(ours) >= _FEWEST_EVENTS and _are_alike(ranker, served, events):
            return None
        theirs = ranks_of(served, events)[:, 0] if events else ours
        if _falls_short(ours, theirs, _LOSS):
            return _objection(ours, theirs, "events", "the served model's")
        if not self.follows_itself:
            if not latest or len(ours) < FEWEST_ROWS:
                return Objection(
                    f"its lists are unlike the served model's, and {len(ours):,} events cannot "
                    "tell which is better",
                    {},
                )
            if not latest.beats_popularity:
                unseen, popular = latest.ranks.T
                return _objection(unseen, popular, "events", "popularity's, which may be as good,")
        self.close()
        return None


class NextItemEpochGate(NextItemGate):
    """The gate of a run with epochs, which judges on a sample of the validation events."""

    _own_events = "validation events"

    def __init__(
        self, config: ResolvedConfig, model: Recommender, spill: str, rows: Iterable[Batch]
    ) -> None:
        super().__init__(config, model, spill)
        every = self._model.with_items(Batch.concatenate(list(rows)))
        every = every.take(telling) if len(telling := self._telling(every)) else every
        self._rows = every[:: math.ceil(len(every) / _VALIDATION_EVENTS) or 1]
        self._unseen: Doubles | None = None

    def before_learning(self, model: Recommender) -> None:
        """Ranks the sample with the final model, the run's best, which is about to learn it."""
        self._good, self._unseen = [], self._rank(ranker_of(self._model), self._rows)

    def passed(self) -> None:
        """Makes the published model the reference if it is the best so far."""
        if self._unseen is None:
            now = self._rank(ranker_of(self._model), self._rows)
            if all(_gains(now[:, 0]).sum() > _gains(one[:, 0]).sum() for _, one in self._good):
                self._good = [_Judged(self._rows, now)]

    def _unseen_ranks(self) -> Doubles:
        if self._unseen is None:
            return self._rank(ranker_of(self._model), self._rows)[:, 0]
        return self._unseen[:, 0]

    def _newest(self, ranker: Ranker) -> tuple[_Judged, Doubles]:
        now = self._rank(ranker, self._rows)  # The served model may have learned them too.
        return _Judged(self._rows, now if self._unseen is None else self._unseen), now[:, 0]


class NextItemStreamGate(NextItemGate):
    """An online run's gate, which keeps two older windows of events.

    A newer one takes a place if the model beat popularity on it, and has not forgotten the older
    ones. So a broken stream never becomes the measure.
    """

    _own_events = "older events"

    def __init__(self, config: ResolvedConfig, model: Recommender, spill: str) -> None:
        super().__init__(config, model, spill)
        self._window: list[_Judged] = []
        self._last: list[_Judged] = []
        self._seen = self._opened = 0
        self._has_begun = False

    def objection(self, probe: Probe) -> Objection | None:
        if not self._has_begun:
            self._ranks.run_on_leader(self._begin)
        self._has_begun = True
        return super().objection(probe)

    def see(self, ranker: Ranker, rows: Batch, ranks: Doubles, stands_for: int) -> None:
        """Records a sample of so many rows that are about to be learned. Only the leader does."""
        self._seen += stands_for
        if not len(telling := self._telling(rows)):
            return
        self._window = [_joined([*self._window, _Judged(rows.take(telling), ranks[telling])])]
        is_long = self._seen - self._opened >= min(self._seen / 4, _WINDOW_ROWS)
        if is_long and len(self._window[0].rows) >= FEWEST_ROWS:
            self._last, self._window, self._opened = self._window, [], self._seen
            if self._last[0].beats_popularity and not self._harm(ranker, _DRIFT):
                self._good = [*self._good[-1:], self._last[0].thinned(_KEPT_EVENTS)]

    def passed(self) -> None:
        if self._good or self.follows_itself:  # Then its own past is enough to go by.
            self.close()

    def overruled(self) -> None:
        super().overruled()
        self._good = []

    def state_dict(self) -> dict[str, Any]:
        good = [
            {name: torch.from_numpy(np.array(one)) for name, one in arrays.items()}
            for rows, ranks in self._good
            for arrays in [{"keys": rows.keys, "offsets": rows.offsets, "ranks": ranks}]
        ]
        return {"good": good, "seen": self._seen, "alone": self._served is None}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = self._opened = state["seen"]
        self._good, self.follows_itself = [], state["alone"]
        for stored in state["good"]:
            keys, offsets, ranks = (stored[name].numpy() for name in ("keys", "offsets", "ranks"))
            nothing = np.empty((len(ranks), 0), np.float32)
            self._good.append(_Judged(Batch(keys, offsets, nothing, nothing), ranks))

    def _begin(self) -> None:
        """Trusts a model that starts as the served one, and keeps its users' last events."""
        store, served = self._model.store, self._served_ranker()
        assert store.histories
        if self._good or not len(users := np.sort(store.histories.keys())):
            return
        users = users[:: math.ceil(len(users) / _KEPT_EVENTS)]
        each = np.arange(len(users) + 1)
        seen = items_before(store.stores.pasts, users, each, None, self._model.length + 1)
        ranker, rows = ranker_of(self._model), rows_of(self._config, users, *seen)
        if not len(rows := rows.take(self._telling(rows))):
            return
        if served is None or _are_alike(ranker, served, self._model.events_of(rows)):
            self.close()
            first = _Judged(rows, self._rank(ranker, rows))
            self._good = [first] * first.beats_popularity

    def _unseen_ranks(self) -> Doubles:
        return np.concatenate(
            [np.empty(0), *(one.ranks[:, 0] for one in self._last + self._window)]
        )

    def _newest(self, ranker: Ranker) -> tuple[_Judged | None, Doubles]:
        latest = _joined(parts) if (parts := self._last + self._window) else None
        return latest, latest.ranks[:, 0] if latest else np.empty(0)


def _joined(parts: list[_Judged]) -> _Judged:
    rows, ranks = zip(*parts, strict=True)
    return _Judged(Batch.concatenate(rows), np.concatenate(ranks))


def _gains(ranks: Doubles) -> Doubles:
    return 1 / np.log2(ranks + 1)


def _falls_short(ours: Doubles, theirs: Doubles, share: float) -> bool:
    """Whether some ranks' NDCG is lower than others', by this share and beyond chance."""
    if len(ours) < _FEWEST_EVENTS:
        return False
    gaps = _gains(theirs) - _gains(ours)
    error = gaps.std() / math.sqrt(len(gaps))
    return bool(gaps.mean() > max(share * _gains(theirs).mean(), 3 * error))


def _objection(ours: Doubles, theirs: Doubles, events: str, whose: str) -> Objection:
    figures = {"ndcg": float(_gains(ours).mean()), "served_ndcg": float(_gains(theirs).mean())}
    reason = "its NDCG at any depth on {:,} {} is {ndcg:.3f}, where {} is {served_ndcg:.3f}"
    return Objection(reason.format(len(ours), events, whose, **figures), figures)


def _are_alike(ours: Ranker, theirs: Ranker, events: Events) -> bool:
    """Whether two models' lists share so many items that no outcome is needed to judge them."""
    asked = events.earlier, events.offsets, events.users
    lists = (
        [
            rows.search(vector, _TOP, seen, None, exact=True)[0]
            for rows, vector, seen in one.queries(*asked)
        ]
        for one in (ours, theirs)
    )
    shared = [np.isin(old, new) for new, old in zip(*lists, strict=True)]
    return bool((every := np.concatenate([np.empty(0), *shared])).sum() >= _ALIKE * len(every))
