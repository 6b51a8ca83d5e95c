"""A model that learns each user's next item, from events with no label."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from longtail.data.batch import Batch, Floats, Ints, offsets_of
from longtail.data.context.catalogue import ItemFeatures
from longtail.data.context.spec import HISTORY, ContextSpec
from longtail.data.context.store import ContextStore
from longtail.data.features import FeatureSpec
from longtail.models.lookups import TableMaker
from longtail.models.recommender import Recommender
from longtail.models.zoo.sasrec import SASRec, SASRecOptions
from longtail.table.keys import KeyArray
from longtail.table.remote import Wanted
from longtail.table.state import state_of

_ITEMS_AT_ONCE = 1 << 16


class Step(NamedTuple):
    """One step's inputs.

    Attributes:
        vectors: (C, D), of the distinct items.
        events: (N,), which of them each event has. The sequences are end to end.
        predicted: the places of the events that are learned, or None for all.
        log_chances: (C,), of each item's being among them.
    """

    vectors: Tensor
    events: Tensor
    lengths: list[int]
    predicted: Tensor | None
    log_chances: Tensor


class NextItemModel(Recommender):
    """Takes batches whose rows are a history and the item that followed it.

    Its tables and its `features` are the items'. It reads their joined columns from `store`.

    Args:
        learns_histories: whether the items of a history are predicted too.
    """

    net: SASRec
    store: ContextStore

    def __init__(
        self,
        spec: FeatureSpec,
        context: ContextSpec,
        net: SASRecOptions,
        tables: TableMaker,
        learns_histories: bool,
    ) -> None:
        self._features_of = ItemFeatures(spec, context)
        super().__init__(self._features_of.spec, net, tables, ())
        assert context.history
        self.item, self._fused = context.history.item, None
        self.length: int = getattr(spec.features[HISTORY], "max_length")  # noqa: B009
        self._bags = spec.keyed.index(HISTORY), spec.keyed.index(self.item)
        self._learns_histories, self._joins = learns_histories, bool(context.joins)
        options = [state_of(table).options for table in self.tables_of(self.item)]
        self._evicts = any(one.evict for one in options)
        # A negative is trained on, which would admit it, and keep it from going idle.
        self._negatives = 0 if self._evicts or any(one.admit for one in options) else net.negatives

    def events_of(self, batch: Batch) -> tuple[KeyArray, Ints, KeyArray]:
        """Gives the histories' items and offsets, and the next items, of the rows that have one."""
        has_item = np.diff(batch.bounds(self._bags[1])) > 0
        batch = batch if has_item.all() else batch.take(np.flatnonzero(has_item))
        return *batch.bag(self._bags[0])[:2], batch.bag(self._bags[1])[0]

    def look_up(self, batch: Batch, *, fuse: bool = False, count: float = 0) -> Any:
        history, offsets, following = self.events_of(batch)
        lengths = np.diff(offsets) + 1
        events = np.insert(history, offsets[1:], following)
        events = events[np.argsort(lengths.repeat(lengths), kind="stable")]
        lengths.sort()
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
        vectors = self._vectors(keys)[0]
        ends = None if self._learns_histories else offsets_of(lengths)[1:] - 1
        return Step(
            vectors,
            torch.from_numpy(which[: len(events)]).to(vectors.device),
            lengths.tolist(),
            None if ends is None else torch.from_numpy(ends).to(vectors.device),
            torch.from_numpy(np.log(chances, dtype=np.float32)).to(vectors.device),
        )

    @property
    def fuses(self) -> bool:
        return True

    def outputs(self, inputs: Any, *, halved: bool = False) -> Tensor:
        """Returns the mean loss: a softmax over the step's items, which stand for the catalogue."""
        vectors, events, lengths, predicted, log_chances = inputs
        if not lengths:
            return torch.as_tensor(vectors.sum() * 0)
        users = self.net.before_each(vectors.index_select(0, events), lengths)
        if predicted is not None:
            users, events = users[predicted], events[predicted]
        return _Softmax.apply(users, vectors, events, log_chances) / len(events)  # type: ignore[no-any-return, no-untyped-call]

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
        self.eval()
        parts = [
            self._vectors(one) for one in np.split(keys, range(0, len(keys), _ITEMS_AT_ONCE)[1:])
        ]
        self.train(was_training)
        vectors, has_row = (torch.cat(each).numpy(force=True) for each in zip(*parts, strict=True))
        kept = has_row | self._joins & ((counts == 0) | (not self._evicts))
        return keys[kept], vectors[kept], counts[kept].astype(np.float32)

    @torch.no_grad()
    def encode(self, items: Floats, lengths: Ints) -> Floats:
        """Maps (B, L, D) items' vectors and (B,) lengths to the users' vectors."""
        if self.training:
            self.eval()
        given = (torch.from_numpy(one).to(self.net._device) for one in (items, lengths))
        vectors: Floats = self.net(*given).numpy(force=True)
        return vectors

    def _vectors(self, keys: KeyArray) -> tuple[Tensor, Tensor]:
        """Gives the items' vectors, and whether each has a row of its own."""
        if not len(keys):
            nothing = torch.zeros(0, self.schema.dim, requires_grad=True).to(self.net._device)
            return nothing, nothing.any(1)
        inputs = super().look_up(self._features_of(keys, self.store.stores)).to(self.net._device)
        own = inputs.embeddings[:, self.schema.fields.index(self.item)]
        return self.net.items(inputs.embeddings, inputs.numbers), own.any(1)


class _Softmax(torch.autograd.Function):
    """The summed loss of a sampled softmax. It keeps one (N, C) matrix, where autograd has three.

    Each item but the right one counts for as many as it was unlikely to be among the C.
    """

    @staticmethod
    def forward(
        ctx: Any, users: Tensor, items: Tensor, right: Tensor, log_chances: Tensor
    ) -> Tensor:
        logits, right = torch.addmm(-log_chances, users, items.T), right[:, None]
        own = logits.scatter_add_(1, right, log_chances[right]).gather(1, right)
        largest = logits.amax(1, keepdim=True)
        sums = logits.sub_(largest).exp_().sum(1, keepdim=True)
        ctx.save_for_backward(users, items, logits.scatter_add_(1, right, -sums), sums)
        return (sums.log() + largest - own).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        users, items, errors, sums = ctx.saved_tensors
        return errors @ items * (grad / sums), errors.T @ (users * (grad / sums)), None, None
