"""Admission and eviction on dicts, for a table of dim 1 under SGD at rate 1 and gradients of 1."""

import collections

import longtail as lt


class PlainTable:
    def __init__(self, start, min_count, max_pending, policies):
        self.start, self.min_count, self.max_pending = start, min_count, max_pending
        self.policies = sorted(policies, key=lambda policy: isinstance(policy, lt.evict.Capacity))
        self.rows, self.pending = {}, {}  # Key to [count, last step, value], and to the first two.
        self.clock = self.admitted = self.evicted = 0

    def step(self, keys):
        self.clock += 1
        for key, seen in collections.Counter(keys).items():
            if key not in self.rows:
                count = self.pending.pop(key, [0])[0]
                if count + seen < self.min_count:
                    self.pending[key] = [count + seen, self.clock]
                    continue
                self.rows[key] = [count, 0, self.start]
                self.admitted += 1
            count, _, value = self.rows[key]
            self.rows[key] = [count + seen, self.clock, value - seen]
        self.evict([policy for policy in self.policies if self.clock % policy.every == 0])

    def upsert(self, keys, value):
        for key in keys:
            count = (self.rows.get(key) or self.pending.pop(key, [0]))[0]
            self.rows[key] = [count, self.clock, value]

    def remove(self, keys):
        for key in keys:
            self.rows.pop(key, None)
            self.pending.pop(key, None)

    def evict(self, policies):
        before = len(self.rows)
        for policy in policies:
            if isinstance(policy, lt.evict.Idle):
                self.rows, self.pending = (
                    {k: row for k, row in part.items() if self.clock - row[1] <= policy.steps}
                    for part in (self.rows, self.pending)
                )
            elif isinstance(policy, lt.evict.SmallNorm):
                self.rows = {k: r for k, r in self.rows.items() if abs(r[2]) >= policy.threshold}
            else:
                self.rows = highest(self.rows, policy.rows, 1 if policy.by == "recency" else 0)
        self.pending = highest(self.pending, self.max_pending, 1)
        self.evicted += before - len(self.rows)
        return before - len(self.rows)


def highest(rows, n, field):
    return dict(sorted(rows.items(), key=lambda item: (item[1][field], item[0]))[-n:])
