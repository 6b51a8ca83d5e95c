"""Drops the histories of the users whom their table has evicted."""

import numpy as np

from longtail.checkpoint.chain import new_consumer
from longtail.checkpoint.parts import PART_BYTES
from longtail.config.run import ResolvedConfig
from longtail.data.batch import Batch
from longtail.data.context.records import RecordTable
from longtail.data.features import Id, column_of
from longtail.models.recommender import Recommender
from longtail.table import columns
from longtail.table.discovery import ranks_for
from longtail.table.keys import KeyArray
from longtail.table.state import TableState, state_of


class Forgetting:
    """Keeps a history only while the user's table has a row or a count for that user.

    It does nothing unless that table evicts. All ranks call it together.

    Args:
        histories: on the leader.
    """

    def __init__(
        self, config: ResolvedConfig, model: Recommender, histories: RecordTable | None
    ) -> None:
        self._histories, self._ranks, self._consumer = histories, ranks_for(model), new_consumer()
        self._evicting = _evicting_table(config, model)

    def __call__(self, batch: Batch | None = None) -> bool:
        """Looks at all users, or after a step on `batch`, at those whom it may have evicted.

        Returns:
            Whether that table evicts.
        """
        if self._evicting is None:
            return False
        table, bag = self._evicting
        if batch is None or self._ranks.all_reduce_or(not table.knows_changes(self._consumer)):
            own = self._histories if self._ranks.leads else None
            users = self._everyones(own.keys() if own else np.empty(0, np.int64))
        else:
            with table.writing():
                removed = columns.scan(table, "removed", PART_BYTES, self._consumer)
                users = np.concatenate([batch.bag(bag)[0], *(p["key"].copy() for p in removed)])
        users = np.unique(users[table.own(users)])
        users = users[~table.contains(users)]
        with table.reading() as core:
            core.read(users, counted := np.empty(len(users), np.bool_), pending=True)
        gone = self._everyones(users[~counted])
        if self._histories:
            self._histories.remove(gone)
        if batch is not None:
            table.follow_changes(self._consumer)
        return True

    def _everyones(self, keys: KeyArray) -> KeyArray:
        heard = self._ranks.all_to_all([keys.tobytes()] * self._ranks.size)
        return np.frombuffer(b"".join(heard), np.int64)


def _evicting_table(config: ResolvedConfig, model: Recommender) -> tuple[TableState, int] | None:
    """Finds the table with a row for each user, if it evicts, and the place of their bag."""
    spec, user = config.spec, config.data.user if config.data.has_history else None
    for place, name in enumerate(spec.keyed):
        if isinstance(feature := spec.features[name], Id) and column_of(name, feature) == user:
            compact = config.table_settings[name].compact
            for table in map(state_of, model.tables_of(spec.owners[name])):
                if table.options.evict and compact.shared_row(str(table.name), 0) is None:
                    return table, place
    return None
