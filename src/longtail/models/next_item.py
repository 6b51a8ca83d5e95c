"""A model that learns each user's next item, from events with no label."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.data.batch import Batch, Floats, Ints, offsets_of
from longtail.data.context.catalogue import Described, Events
from longtail.data.context.records import Mask
from longtail.data.context.spec import HISTORY, ContextSpec
from longtail.data.context.store import ContextStore
from longtail.data.features import FeatureSpec
from longtail.graph.layers import product
from longtail.models.base import NetOptions
from longtail.models.lookups import TableMaker
from longtail.models.recommender import Recommender
from longtail.models.schema import Inputs
from longtail.models.sequences import NextItemNetwork
from longtail.table.keys import KeyArray
from longtail.table.remote import Wanted
from longtail.table.state import state_of

_ITEMS_AT_ONCE = 1 << 16
_ITEMS_PER_STEP, _FEWEST_STEPS = 1024, 16  # Of the catalogue, and between passes over it.


class Step(NamedTuple):
    """One step's inputs.

    Attributes:
        items: the features of the C distinct items, and `own` those of each sequence's user.
        events: (N,), which item each event has. The sequences are end to end.
        predicted: the places of the P events that are learned.
        log_chances: (C,), of each item's being among them.
        hidden: the places in a flat (P, C) of the items that are no rivals of an event's.
    """

    items: Inputs
    own: tuple[Tensor, ...]
    lengths: list[int]
    events: Tensor
    predicted: Tensor
    log_chances: Tensor
    hidden: Tensor


class NextItemModel(Recommender):
    """Takes batches whose rows are a user, a history and the item that followed it.

    Its tables and its `features` are the items', and any of the users' that the network reads. It
    finds their joined columns in `store`.

    Args:
        learns_histories: whether the items of a history are predicted too.
        of_users: the features of a user that the network reads, beside the history.
        counted: features that are looked up only so that their tables can evict idle users.
        negatives: how many of the catalogue's items join each step's own.
    """

    net: NextItemNetwork
    store: ContextStore

    def __init__(
        self,
        spec: FeatureSpec,
        context: ContextSpec,
        net: NetOptions,
        tables: TableMaker,
        *,
        learns_histories: bool,
        of_users: Sequence[str] = (),
        counted: Sequence[str] = (),
        negatives: int = 0,
    ) -> None:
        self.described, self.of_users = Described(spec, context, [*of_users, *counted]), of_users
        self._reads_users = bool(of_users or counted)
        super().__init__(self.described.spec, net, tables, ())
        assert context.history
        self.item, user = context.history.item, context.history.user
        self.length: int = getattr(spec.features[HISTORY], "max_length")  # noqa: B009
        self._bags = {n: spec.keyed.index(n) for n in (HISTORY, self.item, user) if n in spec.keyed}
        self._user_bag, self._learns_histories = self._bags.get(user), learns_histories
        options = [state_of(table).options for table in self.tables_of(self.item)]
        self._evicts = any(one.evict for one in options)
        # A negative is trained on, which would admit it, and keep it from going idle.
        self._negatives = 0 if self._evicts or any(one.admit for one in options) else negatives

    def with_items(self, batch: Batch) -> Batch:
        """Keeps the rows that have an item."""
        has_item = np.diff(batch.bounds(self._bags[self.item])) > 0
        return batch if has_item.all() else batch.take(np.flatnonzero(has_item))

    def events_of(self, batch: Batch) -> Events:
        """Reads the rows that have an item."""
        batch = self.with_items(batch)
        following, users = batch.bag(self._bags[self.item])[0], None
        if self._user_bag is not None:
            users = batch.bag(self._user_bag)[:2]
        return Events.of(*batch.bag(self._bags[HISTORY])[:2], following, users)

    def look_up(self, batch: Batch, *, fuse: bool = False, count: float = 0) -> Any:
        history, offsets, following, users = self.events_of(batch)
        lengths = np.diff(offsets) + 1
        events = np.insert(history, offsets[1:], following)
        events = events[np.argsort(lengths.repeat(lengths), kind="stable")]
        users = users.take(np.argsort(lengths, kind="stable"))
        lengths.sort()
        keys, which, log_chances = self._candidates(events)
        ends = offsets_of(lengths)[1:] - 1
        predicted = np.arange(len(events)) if self._learns_histories else ends
        hidden = _earlier_items(which, lengths, predicted, len(keys))
        arrays = which, predicted, log_chances, hidden
        tensors = [torch.from_numpy(one).to(self.net._device) for one in arrays]
        return Step(*self._inputs(keys, users), lengths.tolist(), *tensors)

    @property
    def fuses(self) -> bool:
        return True

    def outputs(self, inputs: Any, *, halved: bool = False) -> Tensor:
        """Returns the mean loss: a softmax over the step's items, which stand for the catalogue."""
        items, own, lengths, events, predicted, *corrections = inputs
        if not lengths:
            return torch.zeros((), device=self.net._device, requires_grad=True) * 0
        net: Any = self._fused.in_mode() if self._fused and super().fuses else self.net
        vectors = net.items(items)
        users = net.before_each(vectors.index_select(0, events), lengths, *own)
        if not self._learns_histories:
            users, events = users[predicted], events[predicted]
        return _Softmax.apply(users, vectors, events, *corrections) / len(events)  # type: ignore[no-any-return, no-untyped-call]

    def loss(self, outputs: Any, batch: Batch) -> Tensor:
        return torch.as_tensor(outputs)

    def wanted(self, batch: Batch) -> Wanted:
        return self.embeddings.wanted(batch)

    @torch.no_grad()
    def catalogue(self) -> tuple[KeyArray, Floats, Floats]:
        """Gives the sorted keys of the items that can be recommended, their vectors and counts.

        One with no row has its joined columns to go by, unless it may have been evicted.
        """
        assert self.store.catalogue
        (keys, counts), was_training = self.store.catalogue.arrays, self.training
        vectors, has_row = np.empty((len(keys), self.schema.dim), np.float32), counts > 0
        self.eval()
        for start in range(0, len(keys), _ITEMS_AT_ONCE):
            part = slice(start, start + _ITEMS_AT_ONCE)
            items = self._inputs(keys[part], keys[:0])[0]
            vectors[part] = self.net.items(items).numpy(force=True)
            own = items.embeddings[:, self.schema.fields.index(self.item)]
            has_row[part] = own.any(1).numpy(force=True)
        self.train(was_training)
        kept = has_row | self._are_listed(keys) & ((counts == 0) | (not self._evicts))
        return keys[kept], vectors[kept], counts[kept].astype(np.float32)

    def forget_evicted(self, step: int) -> None:
        """Now and then, drops from the catalogue the items that have no row and no side table's."""
        assert self.store.catalogue
        keys = self.store.catalogue.arrays[0]
        if self._evicts and step % max(len(keys) // _ITEMS_PER_STEP, _FEWEST_STEPS) == 0:
            gone = np.setdiff1d(keys[~self._are_listed(keys)], self.catalogue()[0], True)
            self.store.catalogue.remove(gone)

    @torch.no_grad()
    def encode(self, items: Floats, lengths: Ints, users: KeyArray) -> Floats:
        """Maps (B, L, D) items' vectors, (B,) lengths and the users' keys to their vectors."""
        if self.training:
            self.eval()
        given = (torch.from_numpy(one).to(self.net._device) for one in (items, lengths))
        vectors: Tensor = self.net(*given, *self._inputs(users[:0], users)[1])
        return vectors.numpy(force=True)

    def inputs_of(self, features: Batch) -> Inputs:
        """Looks up rows of its own `features`."""
        return super().look_up(features).to(self.net._device)

    def _are_listed(self, items: KeyArray) -> Mask:
        listed = np.zeros(len(items), np.bool_)
        for join, side in zip(self.store.context.joins, self.store.sides, strict=True):
            listed |= join.key == self.item and side.sizes(items) > 0
        return listed

    def _candidates(self, events: KeyArray) -> tuple[KeyArray, Ints, Floats]:
        """Gives a step's distinct items, each event's among them, and the logs of their chances."""
        assert self.store.catalogue
        known, counts = self.store.catalogue.arrays
        # From torch's generator, which checkpoints keep.
        rng = np.random.default_rng(int(torch.randint(2**62, ())))
        drawn = known[rng.choice(len(known), min(self._negatives, len(known)), replace=False)]
        keys, which = np.unique(np.append(events, drawn), return_inverse=True)
        shares = np.zeros(len(keys))
        if len(known):
            places = known.searchsorted(keys).clip(max=len(known) - 1)
            shares = np.where(known[places] == keys, counts[places], 0) / max(counts.sum(), 1)
        missed = (1 - shares) ** len(events) * (1 - len(drawn) / max(len(known), 1))
        chances = np.maximum(1 - missed, 1 / max(len(known), 1))
        return keys, which[: len(events)], np.log(chances, dtype=np.float32)

    def _inputs(self, items: KeyArray, users: KeyArray) -> tuple[Inputs, tuple[Tensor, ...]]:
        """Looks up items and users in one exchange. Gives what the network reads of each."""
        count, users = len(items), users if self._reads_users else users[:0]
        if count + len(users):
            found = self.inputs_of(self.described(items, self.store.stores, users))
        else:
            shapes = (len(self.schema.fields), self.schema.dim), (0, 0), (len(self.schema.numbers),)
            found = Inputs(*(torch.zeros(0, *shape) for shape in shapes)).to(self.net._device)  # type: ignore[arg-type]
        if not len(users):
            return found, ()
        first, second = zip(
            *(torch.split(part, [count, len(users)]) for part in found[:3]), strict=True
        )
        return Inputs(*first), self.net.own(Inputs(*second))


def _earlier_items(which: Ints, lengths: Ints, predicted: Ints, items: int) -> Ints:
    """Lists the places, in a flat (P, items), of what came before each predicted event.

    They are never recommended, so nothing should be spent on ranking them low. But where any user
    comes back to an item, they are rivals like the rest, and none is listed.
    """
    owners = np.arange(len(lengths)).repeat(lengths)
    pairs = np.sort(owners * items + which)
    if (pairs[1:] == pairs[:-1]).any():
        return which[:0]
    starts = offsets_of(lengths)[owners[predicted]]
    counts = predicted - starts
    earlier = np.arange(counts.sum()) + (starts - offsets_of(counts)[:-1]).repeat(counts)
    return np.asarray((np.arange(len(predicted)) * items).repeat(counts) + which[earlier])


class _Softmax(torch.autograd.Function):
    """The summed loss of a sampled softmax. It keeps one (P, C) matrix, where autograd has three.

    Each item but the right one counts for as many as it was unlikely to be among the C.
    """

    @staticmethod
    def forward(
        ctx: Any, users: Tensor, items: Tensor, right: Tensor, log_chances: Tensor, hidden: Tensor
    ) -> Tensor:
        logits, right = product(users, items.T, -log_chances), right[:, None]
        logits.scatter_add_(1, right, log_chances[right]).view(-1).index_fill_(
            0, hidden, -torch.inf
        )
        errors = torch.softmax(logits, 1, out=logits)
        own = errors.gather(1, right)
        ctx.save_for_backward(users, items, errors.scatter_(1, right, own - 1))
        return -own.clamp(min=torch.finfo(own.dtype).tiny).log().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        users, items, errors = ctx.saved_tensors
        return product(errors, items) * grad, product(errors.T, users) * grad, None, None, None
