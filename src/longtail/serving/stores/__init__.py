"""Where a served bundle's rows are kept: in memory, in storage tiers, or in Redis."""
